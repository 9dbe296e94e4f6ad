"""Taking fiducial markers out of a CT."""

import numpy as np

from drrsim.anatomy import Volume
from drrsim.phantoms.editing import BONE_HU

_REACH_MM = 40.0
# Only metal passes the first. A coarse voxel dilutes a marker, whose sum of HU × mm³ is at least the second.
_METAL_HU, _LEAST_HU_MM3 = 2000, 30_000
# A coil is the largest marker. A rod, a stent or a valve is larger.
_LONGEST_MM, _LARGEST_MM3, _BLOOM_MM = 25.0, 600.0, 1.5


def without_markers(ct: Volume, target: Volume) -> tuple[Volume, int]:
    """The CT with the markers near the target's box filled from around them, and how many there were."""
    from scipy import ndimage

    corners = ct.to_index(target.cropped().corners_mm())
    low, high = (
        np.rint(end + sign * _REACH_MM / ct.spacing).astype(int).clip(0)[::-1]
        for end, sign in ((corners.min(axis=0), -1), (corners.max(axis=0), 1))
    )
    near = tuple(map(slice, low, high + 1))
    hu, least_hu = ct.array[near], max(min(_METAL_HU, _LEAST_HU_MM3 / ct.voxel_mm3), 2 * BONE_HU)
    if not hu.size or hu.max() < least_hu:
        return ct, 0

    cube, step_mm, is_marker, count = np.ones((3, 3, 3)), ct.spacing[::-1], np.zeros(hu.shape, bool), 0
    # A marker that touches bone comes apart from it only at the higher level.
    for level_hu, peak_hu in ((BONE_HU, least_hu), (_METAL_HU, 1.4 * _METAL_HU)):
        labels, _ = ndimage.label(hu >= level_hu, cube)
        places = ndimage.find_objects(labels)
        for label in np.unique(labels[(hu >= peak_hu) & ~is_marker]):
            inside = labels[place := places[label - 1]] == label
            is_cut = any(
                part.start == 0 or part.stop == side for part, side in zip(place, hu.shape, strict=True)
            )
            is_short = (np.subtract(inside.shape, 1) * step_mm).max() <= _LONGEST_MM
            if is_short and not is_cut and inside.sum() <= max(_LARGEST_MM3 / ct.voxel_mm3, 12):
                is_marker[place] |= inside
                count += 1
    if not count:
        return ct, 0
    bloom = np.ones(2 * np.ceil(_BLOOM_MM / step_mm).astype(int) + 1)
    labels, _ = ndimage.label(ndimage.binary_dilation(is_marker, bloom), cube)
    cleared = ct.array.copy()
    for label, place in enumerate(ndimage.find_objects(labels), 1):
        around = tuple(slice(max(part.start - 1, 0), part.stop + 1) for part in place)
        # Each voxel takes the nearest tissue's value, which keeps the edge of a tumour beside it.
        nearest = ndimage.distance_transform_edt(labels[around] > 0, step_mm, False, True)
        inside = labels[around] == label
        cleared[near][around][inside] = hu[around][tuple(nearest[:, inside])]
    return ct.with_array(cleared), count
