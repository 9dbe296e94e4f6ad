"""When each frame was taken, and which frames of the tubes belong together."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from drrsim.arguments import Floats, positive
from drrsim.errors import InputError
from drrsim.io.recordings import Recording

MISSING = -1
# A target moves about a millimetre in this time.
_LONGEST_WAIT_S = 0.05
_LEAST_PAIRED_SHARE = 0.5
# In frame intervals.
_MOST_DROPPED, _MOST_JITTER = 100, 0.3


def counts_of(recording: Recording) -> NDArray[np.int64] | None:
    """The numbers in the files' names, if they count frames. Times and UIDs do not."""
    numbers = recording.file_numbers
    return numbers if numbers is not None and np.median(np.diff(numbers)) < 2 else None


def _ticks_of(recording: Recording) -> NDArray[np.int64]:
    """How many frame intervals have passed at each. Names that are times show dropped frames too."""
    if (counts := counts_of(recording)) is not None:
        return counts
    if (numbers := recording.file_numbers) is not None:
        steps = np.diff(numbers) / np.median(np.diff(numbers))
        if (np.abs(steps - np.rint(steps).clip(1, _MOST_DROPPED)) < _MOST_JITTER).all():
            return np.cumsum([0, *np.rint(steps)], dtype=np.int64)
    return np.arange(len(recording))


def check_in_step(recordings: Sequence[Recording]) -> None:
    """With neither times nor counts, nothing tells where a shorter recording lacks its frames."""
    lengths = {int(np.ptp(_ticks_of(one))) for one in recordings}
    if len(lengths) > 1 and any(counts_of(one) is None for one in recordings):
        raise InputError(
            f"the tubes' recordings span {min(lengths) + 1:,} and {max(lengths) + 1:,} frames, and their "
            "names do not tell which are missing; give each frame's time with --geometry"
        )


def times_s_of(recording: Recording, table_s: Floats | None, fps: float | None) -> Floats:
    times_s = recording.time_s if table_s is None else table_s
    if times_s is None:
        if fps is None and len(recording) > 1:
            raise InputError(f"{recording.file} holds no times; give --fps, or a table with --geometry")
        return _ticks_of(recording) / float(positive("fps", 1 if fps is None else fps, ()))
    if fps is not None:
        raise InputError(f"the frames of {recording.file} have their own times; leave out --fps")
    for frame in np.flatnonzero(np.diff(times_s) <= 0)[:1]:
        raise InputError(f"the time of {recording.name(frame + 1)} is not after that of the frame before")
    return times_s


def paired(times_s: Sequence[Floats], keeps_clock: bool) -> tuple[Floats, NDArray[np.int64]]:
    """The time of each step, and `[steps, tubes]` frames. A frame with no partner has its own step.

    A header's clock would tell the day of the treatment, so it starts from 0.
    """
    first_s = times_s[0]
    interval_s = min(float(np.median(np.diff(own_s))) if len(own_s) > 1 else np.inf for own_s in times_s)
    wait_s = min(0.51 * interval_s, _LONGEST_WAIT_S)
    steps = np.full((len(first_s), len(times_s)), MISSING)
    steps[:, 0] = np.arange(len(first_s))
    for tube, own_s in enumerate(times_s[1:], 1):
        leads_s = own_s - first_s if len(own_s) == len(first_s) else np.zeros(1)
        if np.abs(leads_s).min() > max(wait_s, 0.75 * interval_s) and np.ptp(leads_s) <= wait_s:
            raise InputError(
                f"the tubes have equally many frames, but all of them are {abs(leads_s[0]):.3g} s apart, as "
                "if one clock were ahead; the tubes need one clock, which --geometry can give"
            )
        # Where tubes fire in turn, a frame is as near to the next as to the last, and goes with the last.
        nearest = np.searchsorted((first_s[:-1] + first_s[1:]) / 2, own_s - 0.02 * wait_s)
        gaps_s = np.abs(own_s - first_s[nearest])
        close = np.flatnonzero(gaps_s <= wait_s)
        close = close[np.argsort(-gaps_s[close], kind="stable")]
        steps[nearest[close], tube] = close
        lone = np.setdiff1d(np.arange(len(own_s)), steps[:, tube])
        if len(own_s) - len(lone) < _LEAST_PAIRED_SHARE * min(len(own_s), len(first_s)):
            raise InputError(
                f"only {len(own_s) - len(lone):,} of {len(own_s):,} frames have a partner within "
                f"{1000 * wait_s:.0f} ms; the first frames are {own_s[0] - first_s[0]:.3g} s apart, and the "
                "tubes need one clock"
            )
        extra = np.full((len(lone), len(times_s)), MISSING)
        extra[:, tube] = lone
        steps = np.vstack([steps, extra])
    origin_s = 0 if keeps_clock else min(own_s[0] for own_s in times_s)
    each_s = [
        np.where(own == MISSING, np.nan, own_s[own] - origin_s)
        for own, own_s in zip(steps.T, times_s, strict=True)
    ]
    step_s = np.nanmean(each_s, axis=0).round(6)
    # Three tubes may leave two lone frames at one time.
    step_s, order = np.unique(step_s, return_index=True)
    return step_s, steps[order]
