"""A volume as a SimpleITK image."""

from typing import Any

from drrsim.anatomy.volume import Volume


def to_image(volume: Volume) -> Any:
    import SimpleITK as sitk

    image = sitk.GetImageFromArray(volume.array, isVector=volume.array.ndim == 4)
    image.SetSpacing(volume.spacing.tolist())
    image.SetOrigin(volume.origin.tolist())
    image.SetDirection(volume.direction.ravel().tolist())
    return image
