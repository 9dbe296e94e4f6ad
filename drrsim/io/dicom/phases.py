"""The phases of a 4D-CT that share one series UID."""

from collections.abc import Iterator

import numpy as np

from drrsim.io.dicom.slices import Slice, heights_mm
from drrsim.io.dicom.stack import SAME_POSITION_MM
from drrsim.io.phase_names import grouped

# Where vendors record the phase when all phases share one series UID, the most telling first.
_PHASE_KEYWORDS = (
    "NominalPercentageOfRespiratoryPhase",
    "NominalPercentageOfCardiacPhase",
    "TemporalPositionIdentifier",
    "TemporalPositionIndex",
    "SeriesDescription",
    "ImageComments",
    "TriggerTime",
    "SeriesNumber",
    "AcquisitionNumber",
    "StackID",
)


def split_phases(stack: list[Slice]) -> list[tuple[str, list[Slice]]]:
    """(description, slices) for each phase. Repeats that are not phases stay, and are refused later."""
    whole = [(stack[0].text("SeriesDescription"), stack)]
    places = np.cumsum([0, *(np.diff(heights_mm(stack)) >= SAME_POSITION_MM)])
    repeats = np.bincount(places)
    if repeats.max() == 1:
        return whole
    images = {(item.text("SOPInstanceUID"), item.frame, places[index]) for index, item in enumerate(stack)}
    if len(images) < len(stack):
        return whole
    for names in _phase_names(stack, repeats.tolist()):
        phases = grouped(range(len(stack)), names.__getitem__)
        if len(phases) == repeats.max() and all(
            len(set(places[members])) == len(members) > len(repeats) / 2 for members in phases
        ):
            return [_described(names[members[0]], [stack[index] for index in members]) for members in phases]
    return whole


def _described(name: str, slices: list[Slice]) -> tuple[str, list[Slice]]:
    description = slices[0].text("SeriesDescription")
    return description if name.startswith("[SeriesDescription") else f"{description} {name}".strip(), slices


def _phase_names(stack: list[Slice], repeats: list[int]) -> Iterator[list[str]]:
    """Each way to name the phase of every slice. `repeats` counts the slices at each position."""
    for keyword in _PHASE_KEYWORDS:
        yield [f"[{keyword} {item.text(keyword)}]" for item in stack]
    yield [f"[folder {item.path.parent.name}]" for item in stack]
    numbers = [item.text("InstanceNumber") for item in stack]
    if len(set(repeats)) == 1 and len(set(numbers)) == len(stack) and all(map(str.isdigit, numbers)):
        table = np.array(numbers, dtype=int).reshape(len(repeats), -1)
        # Numbers that advance evenly along the table follow the phases; shuffled ones would mix them.
        if np.unique(np.diff(np.sort(table), axis=0)).size == 1:
            yield [f"[phase {rank + 1}]" for rank in table.argsort().argsort().ravel()]
