"""What `inspect` finds. Plain values only, so that `dataclasses.asdict` gives JSON."""

from dataclasses import dataclass

from drrsim.anatomy import Volume


@dataclass(frozen=True)
class SeriesInfo:
    """One CT that `load(..., series=number)` can choose. `size` and `spacing_mm` are (x, y, z)."""

    number: int
    description: str
    size: tuple[int, ...]
    spacing_mm: tuple[float, ...] | None
    position: str | None = None
    uid: str | None = None
    problem: str | None = None

    @classmethod
    def of_grid(
        cls, number: int, description: str, grid: Volume, position: str | None = None
    ) -> "SeriesInfo":
        return cls(number, description, grid.shape[::-1], tuple(grid.spacing.tolist()), position)


@dataclass(frozen=True)
class PhaseSetInfo:
    """A 4D-CT for `load(..., series=name)`. `phases` and their `series` are in breathing order."""

    name: str
    phases: tuple[str, ...]
    series: tuple[int, ...]
    problem: str | None = None


@dataclass(frozen=True)
class StructureInfo:
    """`series` numbers the CT it was drawn on. `volume_ml` is None where the contours do not give one.

    A saved patient's target is a mask, and has no `contours`.
    """

    name: str
    series: int | None
    volume_ml: float | None
    contours: int | None
    file: str


@dataclass(frozen=True)
class IsocenterInfo:
    """A plan's isocentre in LPS, or a saved patient's. `series` numbers the CTs in its frame of reference."""

    plan: str | None
    position_mm: tuple[float, ...]
    series: tuple[int, ...]


@dataclass(frozen=True)
class BeamInfo:
    """`gantry_deg` and `couch_deg` are at its start and its end, or None if it cannot be followed."""

    plan: str
    number: int
    name: str
    is_setup: bool
    gantry_deg: tuple[float, ...] | None
    couch_deg: tuple[float, ...] | None
    travel_deg: float | None
    isocenter_mm: tuple[float, ...] | None


@dataclass(frozen=True)
class Inventory:
    """`problems` has one line for each file that could not be read, or says that there is nothing to list."""

    series: tuple[SeriesInfo, ...]
    structures: tuple[StructureInfo, ...] = ()
    isocenters: tuple[IsocenterInfo, ...] = ()
    problems: tuple[str, ...] = ()
    phase_sets: tuple[PhaseSetInfo, ...] = ()
    beams: tuple[BeamInfo, ...] = ()
    rt_images: int = 0
