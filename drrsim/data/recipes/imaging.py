"""The parts of a recipe that say how an image is taken."""

from dataclasses import replace
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from drrsim import _native
from drrsim.anatomy.patient import MAX_STRUCTURES
from drrsim.data.recipes.angles import Angles
from drrsim.data.recipes.fields import Pair, Section, WholePair, named
from drrsim.engine import METHODS
from drrsim.engine.attenuation import DEFAULT_ENERGY_KEV, Attenuation
from drrsim.errors import InputError
from drrsim.geometry import Imager

Vector = tuple[float, float, float]
Listed = BeforeValidator(lambda given: given if isinstance(given, list | tuple | None) else [given])
MAX_TUBES = 16


class Linac(Section):
    """The arguments of `Imager.linac`."""

    sad_mm: float = 1000
    sid_mm: float = 1500
    shape: WholePair = (256, 256)
    pixel_mm: Pair = (1.6, 1.6)
    offset_mm: tuple[float, float] = (0, 0)
    tilt_deg: Vector = (0, 0, 0)
    tube_angles_deg: Annotated[tuple[float, ...], Listed, Field(min_length=1, max_length=MAX_TUBES)] = (0,)
    parallel: bool = False
    field_radius_px: float | None = None


class Vectors(Section):
    """Any `Imager`, as it is held."""

    vectors: tuple[tuple[Vector, Vector, Vector, Vector], ...] = Field(min_length=1, max_length=MAX_TUBES)
    shape: WholePair
    on_gantry: bool = False
    parallel: bool = False
    field_radius_px: float | None = None

    @classmethod
    def of(cls, imager: Imager) -> Self:
        return cls(**{name: getattr(imager, name) for name in cls.model_fields})


class ImagerChoice(Section):
    preset: str | None = None
    """synctrax, orthogonal, coronal, truebeam, xvi or exactrac; or give linac or custom"""
    tubes: Annotated[tuple[int, ...] | None, Listed] = None
    """the preset's usual ones if null"""
    linac: Linac | None = None
    custom: Vectors | None = None

    @classmethod
    def spelt_out(cls, given: Any) -> Any:
        if isinstance(given, Imager):
            return {"custom": Vectors.of(given), "tubes": given.tubes}
        return {"preset": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _is_one_imager(self) -> Self:
        if [self.preset, self.linac, self.custom].count(None) != 2:
            raise InputError("give one of preset, linac and custom")
        self.build()
        return self

    def build(self) -> Imager:
        if self.preset is not None:
            return Imager.preset(self.preset, self.tubes)
        if self.linac is not None:
            imager = Imager.linac(**dict(self.linac))
        else:
            settings = dict(self.custom or {})
            imager = Imager.from_vectors(*np.swapaxes(settings.pop("vectors"), 0, 1), **settings)
        tubes = imager.tubes if self.tubes is None else self.tubes
        if not len(tubes) == len(set(tubes)) == len(imager.tubes) or not all(
            0 < tube < 1000 for tube in tubes
        ):
            raise InputError(f"tubes must number this imager's {len(imager.tubes)}, from 1 to 999")
        return replace(imager, tubes=tubes)


class Pose(Section):
    gantry_deg: Angles = (0, 0)
    """a range [from, to], or steps such as 0:360:5, which leave out the end"""
    couch_deg: Angles = (0, 0)
    pitch_deg: Angles = (0, 0)
    roll_deg: Angles = (0, 0)
    max_shift_mm: float = Field(default=0, ge=0, le=500)
    """the table's shift is uniform in a ball of this radius"""


class Render(Section):
    method: Annotated[str, named("method", METHODS)] = "trilinear"
    antialias: bool = False
    """average over each pixel, for those much coarser than the voxels"""
    extend: bool = True
    """continue the patient past the scan's ends, by repeating the end slices"""
    energy_kev: float = DEFAULT_ENERGY_KEV
    slice_mm: float | None = Field(default=None, ge=0.25, le=10)
    """interpolate thicker slices to this"""

    @model_validator(mode="after")
    def _can_render(self) -> Self:
        Attenuation(self.energy_kev)
        if self.antialias and self.method != "trilinear":
            raise InputError("antialias needs the method trilinear")
        return self


class Label(Section):
    threshold_mm: float | None = Field(default=None, ge=0)
    """label only the rays that run this far in the target; null for its silhouette"""
    threshold_voxels: float | None = Field(default=None, ge=0)
    """the same, in each CT's in-plane spacings"""
    opening_px: int = Field(default=0, ge=0, le=_native.MAX_ELEMENT_PX)
    closing_px: int = Field(default=0, ge=0, le=_native.MAX_ELEMENT_PX)
    thickness: bool = False
    """also give the mm of target on each ray"""
    structures: Annotated[tuple[str, ...], Listed, Field(max_length=MAX_STRUCTURES)] = ()
    """for segmentation: names whose labels follow the target's as further channels"""

    @model_validator(mode="after")
    def _has_one_threshold(self) -> Self:
        if self.threshold_mm is not None and self.threshold_voxels is not None:
            raise InputError("give threshold_mm or threshold_voxels, and set the other to null")
        return self
