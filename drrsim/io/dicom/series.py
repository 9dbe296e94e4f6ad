"""Slices grouped into CT series, and the user's choice among them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from drrsim.arguments import Floats
from drrsim.errors import InputError
from drrsim.io.dicom.phases import split_phases
from drrsim.io.dicom.slices import Slice, heights_mm
from drrsim.io.paths import natural_key
from drrsim.io.phase_names import COMPOSITE

HOW_TO_CHOOSE = "choose one with series=N (--series N)"

_PERCENT = re.compile(r"(\d+(?:\.\d+)?)\s*%")
_SAME_ORIENTATION = 2e-3


@dataclass(eq=False)
class Series:
    """One volume's slices, sorted along their normal. `number` counts from 1 within a folder tree."""

    number: int
    description: str
    slices: list[Slice]

    def __str__(self) -> str:
        return f"{self.number}: {self.description!r} ({len(self.slices)} slices)"

    @property
    def uid(self) -> str:
        return self.slices[0].text("SeriesInstanceUID")

    @property
    def frame_of_reference(self) -> str:
        return self.slices[0].text("FrameOfReferenceUID")

    @property
    def position(self) -> str:
        return self.slices[0].text("PatientPosition").upper()

    @property
    def origins_mm(self) -> Floats:
        return np.array([item.origin_mm for item in self.slices])

    @cached_property
    def image_uids(self) -> set[str]:
        return {item.text("SOPInstanceUID") for item in self.slices}

    @property
    def percentages(self) -> list[float]:
        """The phases in its description, whether written there or taken from a tag."""
        tagged = re.findall(r"\[NominalPercentageOf\w+ (\d+(?:\.\d+)?)\]", self.description)
        return [float(text) for text in _PERCENT.findall(self.description) + tagged]

    def is_named(self, number: int) -> bool:
        """Whether `number` is its phase, its description or the name of its folder."""
        names = (self.description, self.slices[0].path.parent.name)
        return number in self.percentages or any(name.isdecimal() and int(name) == number for name in names)

    @property
    def is_composite(self) -> bool:
        """Whether it is an average or an intensity projection over the phases of a 4D-CT."""
        return bool(COMPOSITE.search(f"{self.description} {self.slices[0].text('ImageType')}"))


def group_series(slices: list[Slice]) -> list[Series]:
    volumes = [volume for stack in _parallel_stacks(slices) for volume in split_phases(stack)]
    # A lone image beside real volumes is a reference picture or a bolus-tracking scan.
    volumes = [volume for volume in volumes if len(volume[1]) > 1] or volumes
    volumes.sort(key=lambda volume: natural_key(f"{volume[1][0].text('SeriesNumber')} {volume[0]}"))
    return [Series(number, *volume) for number, volume in enumerate(volumes, 1)]


def find_series(candidates: list[Series], choice: int | str) -> Series:
    """By number, else by UID or whole description, else by phase, else by a part of the description."""
    wanted = str(choice).strip().casefold()
    if wanted.removeprefix("#").isdecimal():
        matches = [series for series in candidates if int(wanted.removeprefix("#")) == series.number]
        if matches and wanted.isdecimal():
            _check_number_is_no_name(matches[0], candidates)
    else:
        matches = [series for series in candidates if wanted in (series.uid, series.description.casefold())]
        if phase := _PERCENT.fullmatch(wanted):
            matches = matches or [series for series in candidates if float(phase[1]) in series.percentages]
        else:
            matches = matches or [series for series in candidates if wanted in series.description.casefold()]
    if len(matches) != 1:
        fault = "several series match" if matches else "no series matches"
        raise InputError(f"{fault} {choice!r}; {HOW_TO_CHOOSE}: {listed(matches or candidates)}")
    return matches[0]


def _check_number_is_no_name(numbered: Series, candidates: list[Series]) -> None:
    named = [series for series in candidates if series.is_named(numbered.number)]
    if named and numbered not in named:
        raise InputError(
            f"series {numbered.number} may mean {numbered}, or the folder or phase of {listed(named)}; "
            f"give '#{numbered.number}' or '#{named[0].number}', or a description"
        )


def listed(candidates: Iterable[Series]) -> str:
    return ", ".join(map(str, candidates))


def _parallel_stacks(slices: list[Slice]) -> Iterator[list[Slice]]:
    by_uid: defaultdict[str, list[list[Slice]]] = defaultdict(list)
    for item in slices:
        stacks = by_uid[item.text("SeriesInstanceUID")]
        for stack in stacks:
            if np.abs(stack[0].axes - item.axes).max() < _SAME_ORIENTATION:
                stack.append(item)
                break
        else:
            stacks.append([item])
    for stacks in by_uid.values():
        for stack in stacks:
            yield [stack[index] for index in np.argsort(heights_mm(stack), kind="stable")]
