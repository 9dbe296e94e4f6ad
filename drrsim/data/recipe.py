"""What a training sample shows, and the ranges that its pose is drawn from."""

from dataclasses import dataclass, field

from drrsim.arguments import finite, one_of
from drrsim.engine import METHODS
from drrsim.engine.target import LabelOptions
from drrsim.errors import InputError
from drrsim.fluoro import Degradation
from drrsim.geometry import Imager


@dataclass(frozen=True, eq=False)
class Recipe:
    """A sample is one tube's view at a uniformly drawn pose. The defaults are the `segmentation` recipe."""

    imager: Imager = field(default_factory=lambda: Imager.preset("synctrax"))
    gantry_deg: tuple[float, float] = (0.0, 0.0)
    couch_deg: tuple[float, float] = (0.0, 360.0)
    max_shift_mm: float = 20.0
    """The table's shift is uniform in a ball of this radius."""
    degradation: Degradation | None = field(default_factory=lambda: Degradation.preset("synctrax"))
    method: str = "trilinear"
    label_threshold_mm: float | None = None
    label_opening_px: int = 0
    label_closing_px: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.imager, Imager) or not isinstance(self.degradation, Degradation | None):
            raise InputError("a recipe takes an Imager, and a Degradation or None; see their preset methods")
        for name in ("gantry_deg", "couch_deg"):
            low, high = finite(name, getattr(self, name), (2,))
            if low > high:
                raise InputError(f"{name} must rise, but runs from {low:g} to {high:g}")
        if finite("max_shift_mm", self.max_shift_mm, ()) < 0:
            raise InputError(f"max_shift_mm must not be negative, but is {self.max_shift_mm}")
        one_of("method", self.method, METHODS)
        LabelOptions(self.label_threshold_mm, self.label_opening_px, self.label_closing_px)
        # Refuses gantry angles for an imager that is fixed in the room.
        self.imager.views(gantry=self.gantry_deg)


_BUILT_IN = {"segmentation": Recipe}


def resolve_recipe(recipe: str | Recipe) -> Recipe:
    return recipe if isinstance(recipe, Recipe) else _BUILT_IN[one_of("recipe", recipe, _BUILT_IN)]()
