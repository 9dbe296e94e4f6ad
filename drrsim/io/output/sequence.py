"""What the folder of a sequence has beside its frames: the trajectory, an animation and a contact sheet."""

from pathlib import Path

import numpy as np
from PIL import Image

from drrsim.arguments import Floats
from drrsim.geometry import Views
from drrsim.io.output.animation import Animation
from drrsim.io.output.batch import Batch
from drrsim.io.output.contact_sheet import ContactSheet
from drrsim.io.output.encoding import write_png, write_rows
from drrsim.io.output.tiles import tube_numbers
from drrsim.io.output.trace_plot import TracePlot

SHEET_NAME, TRAJECTORY_NAME, ANIMATION_NAME = "contact_sheet.png", "trajectory.csv", "animation.webp"
_SHEET_TILES = 16
_PLOT_PX = 200


def telling_frames(signal_mm: Floats, count: int) -> dict[int, str]:
    """One from each of `count` stretches, with the deepest inhale and exhale among them and named.

    Even steps may keep time with the breath, so each stretch gives a higher point of it than the last.
    """
    stretches = np.array_split(np.arange(len(signal_mm)), min(count, len(signal_mm)))
    frames = [
        int(stretch[signal_mm[stretch].argsort()[round(share * (len(stretch) - 1))]])
        for stretch, share in zip(stretches, np.linspace(0, 1, len(stretches)), strict=True)
    ]
    extremes = (
        {int(signal_mm.argmin()): "inhale", int(signal_mm.argmax()): "exhale"} if np.ptp(signal_mm) else {}
    )
    for extreme in extremes:
        del frames[np.abs(np.subtract(frames, extreme)).argmin()]
    return dict.fromkeys(frames, "") | extremes


class SequenceOverview:
    """Each batch must hold whole frames."""

    def __init__(self, views: Views, fps: float, signal_mm: Floats) -> None:
        self._tubes = tube_numbers(views)
        frames = telling_frames(signal_mm, max(_SHEET_TILES // len(self._tubes), 2))
        self._sheet, self._animation = ContactSheet(views, frames), Animation(views, fps)
        self._parts: list[dict[str, Floats]] = []

    def add(self, batch: Batch, first_view: int) -> None:
        self._sheet.add(batch, first_view)
        self._animation.add(batch, first_view)
        facts, step = batch.facts, len(self._tubes)
        columns = {name: facts[name][::step] for name in ("frame", "time_s")}
        if "target_mm" in facts:
            columns |= zip(
                ("left_mm", "posterior_mm", "superior_mm"), facts["target_mm"][::step].T, strict=True
            )
            for place, tube in enumerate(self._tubes):
                names = f"tube{tube}_column", f"tube{tube}_row"
                columns |= zip(names, facts["target_px"][place::step].T, strict=True)
        else:
            columns["superior_offset_mm"] = facts["signal_mm"][::step]
        self._parts.append(columns)

    def save(self, folder: Path) -> None:
        columns = {name: np.concatenate([part[name] for part in self._parts]) for name in self._parts[0]}
        with (folder / TRAJECTORY_NAME).open("w", newline="") as table:
            write_rows(table, columns)
        curves_mm = {name.split("_")[0]: values for name, values in columns.items() if name.endswith("_mm")}
        self._animation.save(folder / ANIMATION_NAME, columns["time_s"], curves_mm)

        tiles = self._sheet.picture
        plot = TracePlot(columns["time_s"], curves_mm, tiles.width, _PLOT_PX)
        sheet = Image.new("RGB", (tiles.width, tiles.height + _PLOT_PX))
        sheet.paste(tiles)
        sheet.paste(plot.picture, (0, tiles.height))
        for frame in self._sheet.poses:
            plot.mark(sheet, tiles.height, frame)
        write_png(np.asarray(sheet), folder / SHEET_NAME)
