"""drrsim and a peer on the same work, timed in turns so that both meet the same machine."""

import statistics
from collections.abc import Callable
from dataclasses import astuple, dataclass

# Runs some work, and returns the seconds that one image took.
Timer = Callable[[], float]


@dataclass(frozen=True)
class Contest:
    ours: Timer
    error: float | None = None
    peer: str | None = None
    theirs: Timer | None = None
    peer_error: float | None = None
    rounds_factor: int = 1


@dataclass(frozen=True)
class Result:
    """Times are medians of the rounds. `ratio` is the median of the peer's time over ours in each round."""

    work: str
    ms_per_image: float
    error: float | None = None
    peer: str | None = None
    peer_ms_per_image: float | None = None
    peer_error: float | None = None
    ratio: float | None = None

    HEADINGS = ("Work", "ms/image", "Error", "Beside", "ms/image", "Error", "Ratio")

    def cells(self) -> list[str]:
        forms = ("", ".3g", ".1e", "", ".3g", ".1e", ".3g")
        return [
            "" if value is None else format(value, form)
            for value, form in zip(astuple(self), forms, strict=True)
        ]


def decide(work: str, contest: Contest, rounds: int) -> Result:
    timers = [timer for timer in (contest.ours, contest.theirs) if timer is not None]
    contest.ours()
    seconds = [[timer() for timer in timers] for _ in range(rounds * contest.rounds_factor)]
    ours_ms, *peer_ms = (1e3 * statistics.median(times) for times in zip(*seconds, strict=True))
    ratio = statistics.median(theirs / ours for ours, theirs in seconds) if peer_ms else None
    return Result(
        work, ours_ms, contest.error, contest.peer, next(iter(peer_ms), None), contest.peer_error, ratio
    )
