"""Which series of a folder tree are the phases of one 4D-CT."""

import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial

from drrsim.io.dicom.series import Series
from drrsim.io.phase_names import Naming, grouped, name_phases, numbers_in, pattern
from drrsim.io.scans import set_name

_PHASE_WORD = re.compile(r"(?<![a-z])(?:phase|ph|bin)[\W_]*(\d+)(?![.\d])", re.I)
# A kernel, a thickness or a keV in a description also varies from series to series.
_COUNTED = re.compile(r"(^|(?<![a-z])(ct|t|4d|4dct|resp|gated))[\W_]*\d+$", re.I)
# Two numbered series are more often two scans than a breath.
_LEAST_UNMARKED = 3


@dataclass(eq=False)
class PhaseSet:
    """`series` are in breathing order. `number` counts from 1 within a folder tree."""

    number: int
    series: list[Series]
    naming: Naming

    def __str__(self) -> str:
        first = self.series[0]
        return f"{set_name(self.number)} ({len(self.series)} phases, from {first.slices[0].path.parent})"


def _tag(keyword: str, unit: str, series: Series) -> str:
    value = series.slices[0].text(keyword)
    return value and f"{pattern(series.description).replace('%', '')} phase {value}{unit}"


def _folder(series: Series) -> str:
    return series.slices[0].path.parent.name


def _description(series: Series) -> str:
    return series.description


def _comments(series: Series) -> str:
    return series.slices[0].text("ImageComments")


# Where the phase may be written, the most telling first.
_SOURCES: tuple[Callable[[Series], str], ...] = (
    partial(_tag, "NominalPercentageOfRespiratoryPhase", "%"),
    partial(_tag, "NominalPercentageOfCardiacPhase", "%"),
    _description,
    _comments,
    partial(_tag, "TemporalPositionIdentifier", ""),
    _folder,
)


def find_phase_sets(candidates: list[Series]) -> list[PhaseSet]:
    found: list[tuple[list[Series], Naming]] = []
    for scanned in grouped(
        (series for series in candidates if not series.is_composite),
        lambda series: (series.frame_of_reference, series.slices[0].text("StudyInstanceUID")),
    ):
        for needs_percent in (True, False):
            for source in _SOURCES:
                for group, naming in list(_named_groups(scanned, source)):
                    if naming.is_percent or (not needs_percent and _counts_phases(group, source)):
                        found.append(([group[index] for index in naming.order], naming))
                        scanned = [series for series in scanned if series not in group]
    found.sort(key=lambda one: one[0][0].number)
    return [PhaseSet(number, *one) for number, one in enumerate(found, 1)]


def _named_groups(
    scanned: list[Series], source: Callable[[Series], str]
) -> Iterator[tuple[list[Series], Naming]]:
    texts = {series: source(series) for series in scanned}
    for group in grouped(scanned, lambda series: pattern(texts[series])):
        if naming := name_phases([texts[series] for series in group]):
            yield group, naming
            continue
        # Phases that come twice are two reconstructions or two scans, if something tells them apart.
        for key in _distinctions(len(numbers_in(group[0].description))):
            parts = grouped(group, key)
            namings = [name_phases([texts[series] for series in part]) for part in parts]
            if all(naming and naming.is_percent for naming in namings):
                yield from zip(parts, filter(None, namings), strict=True)
                break


def _distinctions(number_count: int) -> Iterator[Callable[[Series], Hashable]]:
    def number(index: int, series: Series) -> Hashable:
        return tuple(numbers_in(series.description)[index : index + 1])

    yield from (partial(number, index) for index in range(number_count))
    yield lambda series: series.uid
    yield lambda series: series.slices[0].path.parent
    yield lambda series: series.slices[0].path.parent.parent
    yield lambda series: series.slices[0].text("SeriesDate")
    yield lambda series: (len(series.slices), series.slices[0].text("ConvolutionKernel"))


def _counts_phases(group: list[Series], source: Callable[[Series], str]) -> bool:
    """Whether a number with no percent sign is that of a phase."""
    marked = {match[1] for series in group if (match := _PHASE_WORD.search(source(series)))}
    if len(marked) == len(group) or len({series.uid for series in group}) == 1:
        return True
    if len(group) < _LEAST_UNMARKED or len({len(series.slices) for series in group}) > 1:
        return False
    if source is _folder:
        return len({series.description for series in group}) == 1
    return source is _description and bool(_COUNTED.search(group[0].description))
