"""The body and the lungs of a CT, and the grid on which its motion is stored."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from drrsim.anatomy import Volume
from drrsim.anatomy.enclosure import between
from drrsim.anatomy.resampling import reduced
from drrsim.arguments import positive
from drrsim.errors import InputError

Mask = NDArray[np.bool_]

_MASK_SPACING_MM = 3.0
_TISSUE_HU = -450
# Lung holds some blood. The air outside, in the trachea and in the bowel is darker than this.
_AIR_BELOW_HU = -975
_LEAST_LUNG_MM3 = 50_000
# A couch's shell is thinner than the first width. Boards, cables and masks are thinner than the second.
_SHELL_MM, _FIXTURE_MM = 9.0, 21.0
_COUCH_OVERHANG_MM = 60.0
_GRID_MARGIN_MM = 18.0
_MAX_NODES = 20_000_000


def body_mask(ct: Volume) -> Volume:
    """The patient, with the lungs and without the couch, on a grid of about 3 mm."""
    return Regions(ct).body


def lung_mask(ct: Volume) -> Volume:
    """The lungs with their vessels, on a grid of about 3 mm. It is empty if the CT shows none."""
    return Regions(ct).lungs


def model_grid(ct: Volume, spacing_mm: float = 6.0) -> Volume:
    """Zeros on a grid along the LPS axes, round the body with a margin."""
    return Regions(ct).grid(spacing_mm)


class Regions:
    """Finds each region once. `hu` is the CT, upright, reduced and cropped, and the masks share its grid."""

    def __init__(self, ct: Volume) -> None:
        self.hu = reduced(ct.upright(), _MASK_SPACING_MM).cropped(above=_TISSUE_HU)
        self._tissue = self.hu.array > _TISSUE_HU

    @cached_property
    def lungs(self) -> Volume:
        from scipy import ndimage

        # Erosion removes the partial volumes that line the skin, the airways and the bowel.
        cores = ndimage.binary_erosion(~self._tissue & (self.hu.array > _AIR_BELOW_HU), border_value=1)
        labels, count = ndimage.label(cores)
        trunk = _largest_part(self._opened(self._tissue, _SHELL_MM))
        # The foam of a couch or a cushion is as dense as lung, but has the patient on one side only.
        is_inside = between(trunk, axis=1) | between(trunk, axis=2)
        sizes = np.bincount(labels[cores], minlength=count + 1)
        is_lung = np.bincount(labels[cores & is_inside], minlength=count + 1) > 0.7 * sizes
        is_lung &= sizes >= max(_LEAST_LUNG_MM3 / self.hu.voxel_mm3, 0.1 * sizes[is_lung].max(initial=0))
        lungs = ndimage.binary_dilation(is_lung[labels], iterations=2, mask=~self._tissue)
        return self._placed(_filled(ndimage.grey_closing(lungs, 3), across_slices=True))

    @cached_property
    def body(self) -> Volume:
        solid = self._tissue | self.lungs.array
        solid &= self._rows_off_couch(solid)[:, None]
        solid = _filled(self._opened(solid, _SHELL_MM) | self.lungs.array)
        return self._placed(_largest_part(self._opened(solid, _FIXTURE_MM) | self.lungs.array))

    def grid(self, spacing_mm: float = 6.0) -> Volume:
        step_mm = float(positive("spacing_mm", spacing_mm, ()))
        box = self.body.cropped() if self.body.array.any() else self.body
        corners = box.corners_mm(0.5)
        low, high = corners.min(axis=0), corners.max(axis=0)
        # The scan ends where the body does, so nothing lies beyond it along z.
        cells = np.ceil((high - low + (2 * _GRID_MARGIN_MM, 2 * _GRID_MARGIN_MM, 0)) / step_mm - 1e-6)
        if np.prod(cells + 1) > _MAX_NODES:
            size = "×".join(f"{side:.0f}" for side in high - low)
            raise InputError(f"a body of {size} mm needs over {_MAX_NODES:,} nodes at {step_mm:g} mm")
        zeros = np.zeros((cells + 1).astype(int)[::-1], np.float32)
        return Volume(zeros, (step_mm,) * 3, (low + high - cells * step_mm) / 2)

    def _placed(self, mask: Mask) -> Volume:
        return self.hu.with_array(mask)

    def _opened(self, mask: Mask, width_mm: float) -> Mask:
        """`mask` without what is narrower than `width_mm` within a slice."""
        from scipy.ndimage import grey_opening

        return grey_opening(mask, (1, *(2 * (width_mm / self.hu.spacing[1::-1] / 2).astype(int) + 1)))

    def _rows_off_couch(self, solid: Mask) -> Mask:
        """A body narrows towards its front and its back. Where the outline widens again, a couch begins."""
        widths_mm = np.median(solid.sum(axis=2), axis=0) * self.hu.spacing[0]
        is_kept = np.ones(len(widths_mm), bool)
        middle = int(np.searchsorted(widths_mm.cumsum(), widths_mm.sum() / 2))
        for outwards in (slice(middle, None), slice(middle, None, -1)):
            widths = widths_mm[outwards]
            narrowest = np.minimum.accumulate(widths)
            is_couch = (widths > narrowest + _COUCH_OVERHANG_MM) & (narrowest < 0.8 * widths[0])
            is_kept[outwards] = ~np.logical_or.accumulate(is_couch)
        return is_kept


def _largest_part(mask: Mask) -> Mask:
    from scipy.ndimage import label

    labels, count = label(mask)
    return labels == np.bincount(labels[mask]).argmax() if count else mask


def _filled(mask: Mask, across_slices: bool = False) -> Mask:
    """`mask` without its holes. Filling each slice by itself also closes those that the scan's ends cut."""
    from scipy.ndimage import generate_binary_structure, label

    neighbours = generate_binary_structure(3, 1)
    neighbours[::2] &= across_slices
    labels, _ = label(np.pad(~mask, 1, constant_values=True), neighbours)
    return labels[1:-1, 1:-1, 1:-1] != labels[1:-1, :1, :1]
