"""The recorded frames that a command names."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from drrsim.cli import parsing
from drrsim.errors import InputError

if TYPE_CHECKING:
    from drrsim.geometry import Imager, Placement
    from drrsim.io import Recording
    from drrsim.recorded import Session
    from drrsim.tracking.run import Run


@dataclass(frozen=True)
class Stated:
    """What the options say about the frames."""

    profile: list[Path] | None = None
    geometry: list[Path] | None = None
    fps: float | None = None
    gantry: str | None = None
    couch: str | None = None
    kv_offset: float | None = None
    header_isocenter: bool = True

    def refuse(self, remark: str) -> None:
        parsing.refuse_unused(remark, **{**vars(self), "header_isocenter": None})

    def session(
        self,
        frames: "list[str] | list[Recording]",
        imager: "Imager | None",
        setup: "Placement",
        run: "Run | None",
    ) -> "Session":
        """A run gives its own profile, and each angle of which it has learnt only one."""
        from drrsim.geometry.views import ANGLES
        from drrsim.recorded import Session

        typed = {"gantry": self.gantry, "couch": self.couch}
        angles_deg = {
            f"{name}_deg": parsing.parse_numbers(f"--{name}", text, 1, "22.5")[0]
            for name, text in typed.items()
            if text is not None
        }
        ranges = {name: getattr(run.recipe.pose, name)[:2] for name in ANGLES} if run else {}
        session = Session(
            frames,
            imager,
            setup,
            profile=self.profile or (run.recipe.degradation if run else None),
            geometry=self.geometry,
            fps=self.fps,
            angles_deg=angles_deg,
            usual_deg={name: low for name, (low, high) in ranges.items() if low == high},
            kv_offset_deg=self.kv_offset or 0,
            uses_isocenter=self.header_isocenter,
        )
        for name in ANGLES[:2] if run else ():
            if (ends := ranges[name])[0] != ends[1] and name not in session.given:
                angle = name.removesuffix("_deg")
                raise InputError(
                    f"the run covers {angle} angles from {ends[0]:g} to {ends[1]:g}; give --{angle}, or each "
                    "frame's with --geometry"
                )
        if not run and imager and imager.on_gantry and "gantry_deg" not in session.given:
            raise InputError("the imager is on a gantry; give --gantry, or each frame's with --geometry")
        return session

    def inputs(self, session: "Session") -> list[Path]:
        frames = (entry.path for one in session.converters for entry in one.recording.entries)
        return [*frames, *(self.geometry or ())]
