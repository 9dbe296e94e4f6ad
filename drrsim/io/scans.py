"""What every kind of input comes down to: phases that are read on demand, and the patient made of them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from drrsim.anatomy.patient import MAX_PHASES, Patient, check_one_grid
from drrsim.anatomy.volume import Volume
from drrsim.errors import InputError
from drrsim.io.inventory import PhaseSetInfo
from drrsim.io.phase_names import phase_key

if TYPE_CHECKING:
    from drrsim.motion import MotionModel

REFERENCE_NAME = "ct"


@dataclass(eq=False)
class Phase:
    """`grid` gives the geometry without reading voxels."""

    name: str
    grid: Callable[[], Volume]
    ct: Callable[[], Volume]
    mask: Callable[[], Volume] | None = None


@dataclass
class Scan:
    """`reference` is the CT that a saved patient's `motion` deforms, which may be none of its phases.

    `position` and `isocenter` may refuse, so they are called only if the user gave none.
    """

    phases: list[Phase]
    gap: str | None = None
    position: Callable[[], str] = lambda: "HFS"
    isocenter: Callable[[Volume], ArrayLike | None] = lambda grid: None
    reference: Phase | None = None
    motion: Callable[[], "MotionModel | None"] = lambda: None

    @property
    def how_to_choose(self) -> str:
        names = [phase.name for phase in self.phases]
        if self.reference:
            names.append(f"or {REFERENCE_NAME} for the saved patient's own CT")
        return f"give phase= (--phase), one of {', '.join(names)}"

    def find(self, name: object) -> Phase:
        if self.reference and phase_key(name) == REFERENCE_NAME:
            return self.reference
        if len(self.phases) == 1:
            raise InputError(f"there is no phase {name!r}: this is one CT, not a 4D-CT")
        matches = [phase for phase in self.phases if phase.name == name]
        matches = matches or [phase for phase in self.phases if phase_key(phase.name) == phase_key(name)]
        if len(matches) != 1:
            raise InputError(f"there is no phase {name!r}; {self.how_to_choose}")
        return matches[0]

    def check_cycle(self) -> None:
        if len(self.phases) > MAX_PHASES:
            raise InputError(f"{len(self.phases):,} phases are past the limit of {MAX_PHASES}")
        if self.gap:
            raise InputError(f"{self.gap}; add it, or load one phase alone with still=True")
        check_one_grid({phase.name: phase.grid() for phase in self.phases})

    def describe(self, number: int, series: Sequence[int]) -> PhaseSetInfo:
        try:
            self.check_cycle()
            problem = None
        except InputError as error:
            problem = str(error)
        names = tuple(phase.name for phase in self.phases)
        return PhaseSetInfo(set_name(number), names, tuple(series), problem)

    def patient(
        self, phase: object | None, still: bool, isocenter: ArrayLike | None, position: str | None
    ) -> Patient:
        """All that the headers can refuse is refused before voxels are read."""
        contoured = [one for one in self.phases if one.mask]
        first = self.reference or (contoured or self.phases)[0]
        chosen = first if phase is None else self.find(phase)
        if not chosen.mask and (first.mask or contoured):
            names = ", ".join(one.name for one in contoured or [first])
            raise InputError(f"the target is not on phase {chosen.name}, only on {names}")
        if not still:
            self.check_cycle()
        position = self.position() if position is None else position
        isocenter = self.isocenter(chosen.grid()) if isocenter is None else isocenter
        if isocenter is None and first is not chosen and first.mask:
            # An isocentre that followed the target from phase to phase would hide its motion.
            isocenter = first.mask().centroid_mm()

        kept = [chosen] if still else self.phases
        masks = {one: one.mask() if one.mask else None for one in dict.fromkeys([chosen, *kept])}
        cts = {one: one.ct() for one in masks}
        return Patient(
            cts[chosen],
            masks[chosen],
            isocenter,
            position,
            phases=[cts[one] for one in kept],
            phase_targets=[masks[one] for one in kept],
            phase_names=[one.name for one in kept],
            motion=self.motion() if chosen is self.reference and not still else None,
        )


def set_name(number: int) -> str:
    """What `series` takes to choose a whole 4D-CT."""
    return f"4D:{number}"


def chosen_set(series: object, count: int) -> int | None:
    """The index of the 4D-CT that `series` names among `count`, or None if it names something else."""
    match = re.fullmatch(r"4d:(\d{1,9})", str(series).strip(), re.I)
    if match and not 1 <= int(match[1]) <= count:
        raise InputError(f"there is no {series}: 'drrsim inspect' finds {count} 4D-CT{'s' * (count != 1)}")
    return int(match[1]) - 1 if match else None
