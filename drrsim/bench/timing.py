"""drrsim and a peer on the same work, timed in turns so that both meet the same machine."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

# Runs some work, and returns the seconds that one image took.
Timer = Callable[[], float]

# What people read for the parts of a contest's name.
_WORDS = {
    "trilinear": "DRR",
    "siddon": "Siddon DRR",
    "label and image": "DRR with label",
    "new sample": "New deformed sample",
    "degradation": "Fluoroscopy noise",
    "64×64 frames": "Breathing frames, 64×64",
    "gantry": "gantry views",
    "couch": "couch views",
    "synctrax": "SyncTraX",
}
# Labelling has no peer, and is timed against drrsim itself.
UNLABELLED = "drrsim without label"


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
    """Times are medians of the rounds. `ratio` is the median of the peer's time over ours in each round.

    `spread` is our slowest round less our fastest, over the median.
    """

    work: str
    ms_per_image: float
    error: float | None = None
    peer: str | None = None
    peer_ms_per_image: float | None = None
    peer_error: float | None = None
    ratio: float | None = None
    spread: float | None = None

    HEADINGS = ("Work", "ms/image", "Spread", "Error", "Peer", "ms/image", "Error", "Lead")

    @property
    def title(self) -> str:
        return ", ".join(_WORDS.get(part, part) for part in self.work.split(", "))

    def cells(self) -> list[str]:
        def cell(value: float | None, show: Callable[[float], str]) -> str:
            return "" if value is None else show(value)

        return [
            self.title,
            figures(self.ms_per_image),
            cell(self.spread, "{:.0%}".format),
            cell(self.error, "{:.1e}".format),
            self.peer or "",
            cell(self.peer_ms_per_image, figures),
            cell(self.peer_error, "{:.1e}".format),
            cell(self.ratio, lambda ratio: f"{figures(ratio)}×"),
        ]


def figures(value: float, digits: int = 3) -> str:
    """To so many significant digits, and never with an exponent."""
    rounded = f"{value:.{digits - 1}e}"
    return f"{float(rounded):,.{max(digits - 1 - int(rounded.partition('e')[2] or 0), 0)}f}"


def decide(work: str, contest: Contest, rounds: int) -> Result:
    timers = [timer for timer in (contest.ours, contest.theirs) if timer is not None]
    contest.ours()
    seconds = [[timer() for timer in timers] for _ in range(rounds * contest.rounds_factor)]
    ours_ms, *peer_ms = (1e3 * statistics.median(times) for times in zip(*seconds, strict=True))
    ratio = statistics.median(theirs / ours for ours, theirs in seconds) if peer_ms else None
    own_s = [times[0] for times in seconds]
    spread = 1e3 * (max(own_s) - min(own_s)) / ours_ms if len(own_s) > 1 else None
    return Result(
        work,
        ours_ms,
        contest.error,
        contest.peer,
        next(iter(peer_ms), None),
        contest.peer_error,
        ratio,
        spread,
    )
