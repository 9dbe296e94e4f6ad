"""What a render returns."""

from dataclasses import dataclass, field
from functools import cached_property

from drrsim.arguments import Floats
from drrsim.engine.backends import Array
from drrsim.engine.sheets import Sheets
from drrsim.geometry import Views


@dataclass(frozen=True, eq=False)
class Frames:
    """Arrays of the renderer's backend. The four that describe the target are None without one."""

    views: Views
    _cuts: Sheets = field(repr=False)
    line_integral: Array
    """float32 `[N, H, W]`, without units."""
    image: Array
    """uint8 `[N, H, W]`: air is bright, and all outside the field is 0."""
    window: Array
    """float32 `[N, 2]`: the line integrals shown as white and as black."""
    thickness: Array = None
    """float32 `[N, H, W]`: mm of target on each ray."""
    label: Array = None
    """bool `[N, H, W]`, false outside the field."""
    target_px: Array = None
    """float64 `[N, 2]`: the column and row of the target's centroid."""
    target_mm: Array = None
    """float64 `[N, 3]`: the target's centroid in LPS."""
    labels: Array = None
    """bool `[N, C, H, W]`: a channel for any target, and then one for each of the patient's structures."""
    thicknesses: Array = None
    """float32 `[N, C, H, W]`, likewise."""
    label_names: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.views)

    @cached_property
    def truncated_share(self) -> Floats:
        """NumPy `[N]`: the share of rays that leave the scan inside the patient, at its ends or its sides."""
        return self._cuts.share(self.views)
