"""A tracked trajectory, the files that it is saved as, and positions read back from such a table."""

import csv
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin

from drrsim.arguments import Floats
from drrsim.errors import InputError
from drrsim.geometry import Setup, transforms
from drrsim.io.atomic import new_files, staged_file, staged_files
from drrsim.io.paths import PathName, existing, new_file, reading
from drrsim.io.traces import breathing
from drrsim.io.traces.tables import TextTable
from drrsim.viz.frames import Animation

_POSITION_COLUMNS = ("left_mm", "posterior_mm", "superior_mm")
BEAM_COLUMNS = ("beam_l", "beam_p", "beam_s")
_OTHER_COLUMNS = re.compile(r"tube\d+_(column|row)|pixel_mm|beam_[lps]")
_FIRST_FRAME_SUFFIX, _REFUSED = ".first.png", "drrsim refused this frame"
_NUMBER_FORMAT = "%.4f"


class Positions(NamedTuple):
    time_s: Floats
    position_mm: Floats
    """`[N, 3]` in LPS, with NaN where there is none."""
    others: Mapping[str, Floats] = MappingProxyType({})
    """Further columns, by their headings."""


def read_positions(path: PathName, *, forecast: bool = False) -> Positions:
    """Unlike `read_trace`, it keeps the clock, the origin and the gaps as they are.

    `forecast` reads the forecasts that a `Trajectory` has saved, at the times that they are for.
    """
    path = existing(path)
    with reading(path):
        table = TextTable(path)
        unnamed = InputError(f"{path} needs the columns time_s, left_mm, posterior_mm and superior_mm")
        try:
            found, axes = breathing.find_columns(table, _forecast_names(table) if forecast else None)
        except breathing.UnnamedColumnsError:
            raise unnamed from None
        if "time" not in found or len(axes) != 3:
            raise unnamed
        headings = table.headings_with(("time_s",)) * (not forecast)
        others = {name: place for place, name in enumerate(headings) if _OTHER_COLUMNS.fullmatch(name)}
        places = [found["time"].place, *(axis.place for axis in axes), *others.values()]
        cells, lines = table.read(places, strict=True)
    time_s = cells[:, 0] * (found["time"].unit or 1)
    position_mm = cells[:, 1:4] * [axis.to_lps_mm for axis in axes]
    for row in np.flatnonzero(~(np.diff(time_s, prepend=-np.inf) > 0))[:1]:
        raise InputError(f"{table.quote(lines[row])} has no time, or none later than the line before")
    for row in np.flatnonzero(np.isnan(position_mm).any(axis=1) & ~np.isnan(position_mm).all(axis=1))[:1]:
        raise InputError(f"{table.quote(lines[row])} has only a part of a position")
    for row in np.flatnonzero(breathing.is_lost(position_mm))[:1]:
        cause = breathing.LOST_MARKER
        raise InputError(f"{table.quote(lines[row])} is no position: {cause}. Leave those cells empty")
    if found["time"].unit is None:
        breathing.check_steps_are_seconds(path, time_s)
    return Positions(time_s, position_mm, dict(zip(others, cells[:, 4:].T, strict=True)))


def _forecast_names(table: TextTable) -> list[str]:
    headings = table.headings_with(("forecast_time_s",))
    if not headings:
        raise InputError(f"{table.path} holds no forecasts; write them with a latency in `drrsim.track`")
    wanted = {f"forecast_{name}": name for name in ("time_s", *_POSITION_COLUMNS)}
    end = headings.index("forecast_time_s") + len(wanted)
    return [wanted.get(heading, "-") for heading in headings[:end]]


class Timing(NamedTuple):
    """How fast a sequence came and was tracked, and what the filter did to it.

    Attributes:
        median_ms: The tracker's median time for one time step.
        p99_ms: Its 99th percentile.
        rate_hz: The sequence's frames per second, from its median interval.
        dropped_frames: How many frames the gaps in its times would hold.
        cutoff_hz: The filter's cutoff, if there is one.
        filter: `zero-phase` or `causal`, or `none` if nothing was filtered.
        filter_delay_ms: How far the positions lag behind breathing.

    Example:
        >>> drrsim.track("run/", "sequence/").timing.median_ms
    """

    median_ms: float
    p99_ms: float
    rate_hz: float
    dropped_frames: int
    cutoff_hz: float | None
    filter: str
    filter_delay_ms: float


@dataclass(frozen=True, eq=False, repr=False)
class Trajectory:
    """Where a target or a marker was at each of N time steps. An array holds NaN where there is no position.

    Attributes:
        time_s: `[N]`, the time of each step.
        position_mm: `[N, 3]`, the centroid in LPS.
        reasons: For each step, why it has no position, or None.
        setup: The isocentre in LPS, and how the patient lay.
        tubes: The tubes' numbers.
        pixels: `[N, tubes, 2]`, the column and row in each tube's frames as they were given.
        pixel_mm: The size of the first tube's pixel at the isocentre.
        beams: With one tube, `[N, 3]`: the unit vector in LPS along which the position is only estimated.
        depth_sd_mm: With one tube, `[N]`: the standard error of that estimate.
        uncertainty_mm: `[N]`, the standard error that the network expects. It is None for a marker.
        latency_ms: How far ahead the forecasts are, if there are any.
        forecast_mm: `[N, 3]`, where each step expects the target after that latency.
        forecast_radius_mm: `[N]`, the radius that should hold the target nine times in ten.
        true_mm: `[N, 3]`, the target's true path, if the sequence was simulated.
        timing: A tracker's speed, and what its filter did.
        first_frame: A Pillow image of the first frame beside its DRR, if that was checked.
        similarity: For each tube, the correlation of that frame's detail with the DRR's.
        pose: `[4, 4]`: the set-up error that was allowed for, if any. The positions include it.

    Example:
        >>> trajectory = drrsim.track("run/", "sequence/")
        >>> trajectory.position_mm[trajectory.found].mean(axis=0)
        >>> trajectory.save("track.csv")
    """

    time_s: Floats
    position_mm: Floats
    reasons: list[str | None]
    setup: Setup
    tubes: tuple[int, ...]
    pixels: Floats
    pixel_mm: float
    beams: Floats | None = None
    depth_sd_mm: Floats | None = None
    uncertainty_mm: Floats | None = None
    latency_ms: float | None = None
    forecast_mm: Floats | None = None
    forecast_radius_mm: Floats | None = None
    true_mm: Floats | None = None
    timing: Timing | None = None
    first_frame: Image.Image | None = None
    similarity: list[float] | None = None
    _animation: Animation | None = None
    _inputs: Sequence[Path] = ()
    pose: Floats | None = None

    def __len__(self) -> int:
        return len(self.time_s)

    def __repr__(self) -> str:
        return f"<Trajectory with a position in {self.found.sum():,} of {len(self):,} frames>"

    @property
    def found(self) -> NDArray[np.bool_]:
        """`[N]`: whether each step has a position."""
        return np.array([reason is None for reason in self.reasons], bool)

    @property
    def refusals(self) -> Counter[str]:
        """How many steps have no position for each reason."""
        return Counter(filter(None, self.reasons))

    @property
    def is_depth_estimated(self) -> bool:
        """Whether the positions are from one tube, which sees no depth."""
        return self.beams is not None

    @property
    def positions(self) -> Positions:
        """The times, positions, pixels and beams, rounded as the saved CSV has them."""
        columns = self._columns().items()
        others = {name: _rounded(values) for name, values in columns if _OTHER_COLUMNS.fullmatch(name)}
        return Positions(np.array(self._time_cells(), float), _rounded(self.position_mm), others)

    @property
    def forecasts(self) -> Positions | None:
        """The forecasts at the times that they are for, rounded as the saved CSV has them, or None."""
        if self.forecast_mm is None:
            return None
        return Positions(_rounded(self._columns()["forecast_time_s"]), _rounded(self.forecast_mm))

    def save(self, path: PathName, *, overwrite: bool = False) -> list[Path]:
        """Write the CSV, and beside it the plot, a tracker's animation, and a checked first frame.

        Args:
            path: The CSV's name. The others end in `.png`, `.webp` and `.first.png` instead.
            overwrite: Whether to replace earlier files. A file that was tracked is never replaced.

        Returns:
            The files that were written, in that order.
        """
        from drrsim.viz import plots

        files = trajectory_files(path, overwrite, self._animation is not None)
        # An earlier picture shows the frames of the trajectory that is being replaced.
        stale = [files[0].with_suffix(_FIRST_FRAME_SUFFIX)] * (overwrite and self._animation is not None)
        if self.first_frame is not None:
            files, stale = [*files, first_frame_file(files[0], overwrite)], []
        curves_mm = {"marker" if self.timing is None else "tracker": self.position_mm}
        if self.forecast_mm is not None:
            ahead_s = self._columns()["forecast_time_s"]
            axes = [np.interp(self.time_s, ahead_s, axis_mm, np.nan) for axis_mm in self.forecast_mm.T]
            curves_mm["forecast"] = np.column_stack(axes)
        with staged_files(files, self._inputs, stale) as drafts:
            self._write_table(drafts[0])
            plots.trajectory(self.time_s, curves_mm, self.true_mm).savefig(drafts[1], dpi=110)
            if self._animation is not None:
                axes_mm = dict(zip(transforms.AXES, self.position_mm.T, strict=True))
                self._animation.save(drafts[2], self.time_s, axes_mm)
            if self.first_frame is not None:
                self.first_frame.save(drafts[-1])
        return [*map(Path, files)]

    def _write_table(self, path: Path) -> None:
        columns = self._columns()
        rows = zip(self._time_cells(), np.column_stack([*columns.values()]), self.reasons, strict=True)
        with path.open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(["frame", "time_s", "found", *columns, "reason"])
            for frame, (time_s, row, reason) in enumerate(rows):
                cells = (_NUMBER_FORMAT % number if np.isfinite(number) else "" for number in row)
                table.writerow([frame, time_s, int(reason is None), *cells, reason])

    def _time_cells(self) -> list[str]:
        return [np.format_float_positional(time_s, 9, trim="-") for time_s in self.time_s]

    def _columns(self) -> dict[str, Floats]:
        columns = dict(zip(_POSITION_COLUMNS, self.position_mm.T, strict=True))
        columns |= pixel_columns(self.tubes, self.pixels, self.pixel_mm)
        if self.uncertainty_mm is not None:
            columns["uncertainty_mm"] = self.uncertainty_mm
        if self.beams is not None and self.depth_sd_mm is not None:
            columns |= zip(BEAM_COLUMNS, self.beams.T, strict=True)
            columns["estimated_depth_sd_mm"] = self.depth_sd_mm
        if self.latency_ms is not None and self.forecast_mm is not None:
            names = [f"forecast_{name}" for name in ("time_s", *_POSITION_COLUMNS, "radius_mm")]
            ahead = [self.time_s + self.latency_ms / 1000, *self.forecast_mm.T, self.forecast_radius_mm]
            columns |= zip(names, ahead, strict=True)
        return columns


def pixel_columns(tubes: Sequence[int], pixels: Floats, pixel_mm: float) -> dict[str, Floats]:
    """From `[N, tubes, 2]`, and the size of a pixel at the isocentre."""
    names = [f"tube{tube}_{axis}" for tube in tubes for axis in ("column", "row")]
    values = pixels.reshape(len(pixels), -1).T
    return dict(zip(names, values, strict=True), pixel_mm=np.full(len(pixels), pixel_mm))


def _rounded(values: Floats) -> Floats:
    return np.char.mod(_NUMBER_FORMAT, values).astype(float)


def trajectory_files(path: PathName, overwrite: bool, is_animated: bool) -> list[Path]:
    return new_files(path, (".csv", ".CSV"), (".png", ".webp")[: 1 + is_animated], overwrite)


def first_frame_file(table: Path, overwrite: bool) -> Path:
    """The picture that a refusal has left behind may always be replaced."""
    path = table.with_suffix(_FIRST_FRAME_SUFFIX)
    is_refusal = path.is_file() and _REFUSED.encode() in path.read_bytes()[:200]
    return new_file(path, (".png",), overwrite or is_refusal)


def save_refused_frame(picture: Image.Image, path: Path) -> None:
    (comment := PngImagePlugin.PngInfo()).add_text("Comment", _REFUSED)
    with staged_file(path) as draft:
        picture.save(draft, pnginfo=comment)
