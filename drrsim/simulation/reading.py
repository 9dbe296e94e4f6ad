"""Reading what `simulate` and `render` have saved, as an imager would have recorded it."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drrsim.arguments import Floats, finite
from drrsim.errors import InputError
from drrsim.geometry import Setup, Views
from drrsim.geometry.transforms import lps_from_table
from drrsim.geometry.views import ANGLES, POSE, image_shape
from drrsim.io import read_frames
from drrsim.io.frames import Recording, in_order
from drrsim.io.paths import parse_document, reading
from drrsim.io.writers.folder import earlier_files

FORMAT, FORMAT_VERSION = "drrsim sequence", 1
# The first that a sequence has is what an imager would have recorded.
_LAYERS = ("colour", "degraded", "image")
_VECTORS = ("source_mm", "detector_mm", "column_step_mm", "row_step_mm")

Images = NDArray[np.uint8]


@dataclass(frozen=True)
class SavedSequence:
    time_s: Floats
    images_of: Callable[[int], Images]
    """A frame's `[tubes, H, W]`, or `[tubes, H, W, 3]`."""
    views: Views
    """One for each frame and tube."""
    setup: Setup
    target_mm: Floats | None
    inputs: list[Path]
    """The files that it comes from, which no output may replace."""


def is_simulated(path: Path) -> bool:
    return path.suffix.lower() == ".npz" or (path / "settings.json").is_file()


def read_sequence(path: Path, tubes: Collection[int], imager: str | None) -> SavedSequence:
    """A folder or an NPZ file, through a run's tubes. `imager` is the run's preset, if it has one."""
    with reading(path):
        settings = parse_document(path, stored_settings(path), FORMAT, FORMAT_VERSION)
        metadata = _contents(path)
        check_tubes(path, settings, tubes, imager)
        rows = np.column_stack([np.flatnonzero(metadata["tube"] == tube) for tube in tubes])
        firsts, count = rows[:, 0], settings["frames"]
        if not np.array_equal(metadata["frame"][firsts], np.arange(count)):
            raise InputError(f"{path} is damaged: it does not list its {count:,} frames in order")
        setup = Setup(finite("isocenter_mm", settings["isocenter_mm"], (3,)), settings["position"])
        stack = metadata.get("recorded")
        images_of = _png_reader(path, tubes, count) if stack is None else lambda frame: stack[rows[frame]]
        views = _views(settings, metadata, setup)[rows.ravel()]
        target_mm = metadata["target_mm"][firsts] if "target_mm" in metadata else None
        time_s = finite("time_s", metadata["time_s"][firsts])
    return SavedSequence(time_s, images_of, views, setup, target_mm, earlier_files(path, views, None, False))


def read_rendered(path: Path) -> SavedSequence:
    """All the tubes of what either function has saved. The poses of `render` count as one a second."""
    with reading(path):
        if "format" in (settings := json.loads(stored_settings(path))):
            return read_sequence(path, settings["tubes"], None)
        metadata = _contents(path)
        setup = Setup(finite("isocenter_mm", settings["isocenter_mm"], (3,)), settings["position"])
        views, stack = _views(settings, metadata, setup), metadata.get("recorded")
        rows = np.arange(len(views)).reshape(-1, len(np.unique(views.poses["tube"])))
        if stack is None:
            files = next(filter(None, ([*path.glob(f"{layer}_[0-9]*.*")] for layer in _LAYERS)), [])
            if len(files) != len(views):
                raise InputError(f"{path} is damaged: it does not hold its {len(views):,} images")
            recording = read_frames(in_order(files))

    def images_of(pose: int) -> Images:
        return (
            np.stack([_greys(recording, row) for row in rows[pose]]) if stack is None else stack[rows[pose]]
        )

    return SavedSequence(
        np.arange(len(rows), dtype=float),
        images_of,
        views,
        setup,
        None,
        earlier_files(path, views, None, False),
    )


def check_tubes(name: object, settings: dict[str, Any], tubes: Collection[int], imager: str | None) -> None:
    if lacking := [tube for tube in tubes if tube not in settings["tubes"]]:
        if imager and (own := settings.get("imager")) and str(own).casefold() != imager.casefold():
            raise InputError(
                f"{name} was simulated with {own}, and the run was trained for {imager}; simulate it "
                f"with the imager {imager}"
            )
        raise InputError(f"{name} has the tubes {settings['tubes']}, and the run needs tube {lacking[0]} too")


def _png_reader(path: Path, tubes: Collection[int], count: int) -> Callable[[int], Images]:
    layer = next((name for name in _LAYERS if (path / f"{name}_tube{min(tubes)}").is_dir()), _LAYERS[-1])
    files = [read_frames(path / f"{layer}_tube{tube}") for tube in tubes]
    if any(len(own) != count for own in files):
        raise InputError(f"{path} is damaged: it does not hold its {count:,} frames")
    return lambda frame: np.stack([_greys(own, frame) for own in files])


def _greys(recording: Recording, index: int) -> Images:
    return np.rint(recording[index].clip(0, 1) * 255).astype(np.uint8)


def stored_settings(path: Path) -> bytes | str:
    if path.is_dir():
        return (path / "settings.json").read_bytes()
    with np.load(path) as arrays:
        return str(arrays.get("settings"))


def _contents(path: Path) -> dict[str, Any]:
    return _folder_contents(path) if path.is_dir() else _archive_contents(path)


def _folder_contents(path: Path) -> dict[str, Any]:
    table = np.genfromtxt(path / "views.csv", delimiter=",", names=True, ndmin=1, encoding="utf-8-sig")
    metadata = {name: table[name] for name in table.dtype.names or ()}
    for name in ("shift_mm", "target_mm", *_VECTORS):
        if name.replace("_mm", "_x_mm") in metadata:
            metadata[name] = np.column_stack([metadata[name.replace("_mm", f"_{axis}_mm")] for axis in "xyz"])
    return metadata


def _archive_contents(path: Path) -> dict[str, Any]:
    with np.load(path) as arrays:
        recorded = next(arrays[name] for name in _LAYERS if name in arrays)
        names = ("frame", "time_s", "tube", *ANGLES, "lao_deg", "shift_mm", "target_mm", *_VECTORS)
        return {name: arrays[name] for name in names if name in arrays} | {"recorded": recorded}


def _views(settings: dict[str, Any], metadata: dict[str, Any], setup: Setup) -> Views:
    poses = np.empty(len(metadata["tube"]), POSE)
    for name in ("tube", *ANGLES, "shift_mm"):
        poses[name] = finite(name, metadata[name])
    vectors, to_lps = np.stack([metadata[name] for name in _VECTORS], axis=1), lps_from_table(setup)
    vectors[:, :2] -= to_lps[:3, 3]
    rows, columns = shape = image_shape(settings["shape"])
    center_px = ((columns - 1) / 2, (rows - 1) / 2)
    parallel, radius_px = settings["parallel"], settings["field_radius_px"]
    position = setup.position if "lao_deg" in metadata else None
    return Views(vectors @ to_lps[:3, :3], poses, parallel, radius_px, shape, center_px, position)
