"""From a recorded frame to line integrals on an imager's pixels, up to a gain and an offset."""

import warnings
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from drrsim.arguments import Floats
from drrsim.data.recipes.profile import Conversion
from drrsim.errors import InputError, Notice
from drrsim.geometry import Placement, Views
from drrsim.geometry.views import image_shape
from drrsim.io.frame_files import Greys
from drrsim.io.recordings import Recording
from drrsim.recorded.blades import open_box
from drrsim.recorded.zero_level import find_zero_level

# Half a step of 16 bits stands for a pixel that has seen nothing.
_DARKEST = 0.5 / 65535
_SAME_PROPORTIONS = 0.02

Attenuation = NDArray[np.float32]


class Converter:
    """For one recording. A pixel that is hidden, or that the recording lacks, becomes NaN."""

    def __init__(self, recording: Recording, settings: Conversion) -> None:
        self.recording, self.settings = recording, settings
        self.is_linear = (
            bool(recording.is_linear) if settings.response is None else settings.response == "linear"
        )
        self.box_px = top, left, rows, columns = settings.crop_px or (0, 0, *recording.shape)
        if top + rows > recording.shape[0] or left + columns > recording.shape[1]:
            size = "{}×{}".format(*recording.shape)
            raise InputError(
                f"the profile's crop_px {list(self.box_px)} reaches beyond the {size} of {recording.file}"
            )
        stated = recording.is_air_bright
        self.is_air_bright = (
            stated is not False if settings.polarity is None else settings.polarity == "air-bright"
        )
        if stated not in (None, self.is_air_bright):
            warnings.warn(
                f"{recording.file} is read as {settings.polarity}, as its profile or option says, though its "
                "PixelIntensityRelationshipSign says the opposite",
                Notice,
                stacklevel=2,
            )
        self.zero_level: float | None = None
        self._black = 0.0 if self.is_air_bright else 1.0
        if self.is_linear:
            self.zero_level = find_zero_level(recording, self.box_px, self.is_air_bright, settings.zero_level)
            self._black = recording.scale(0).share_of(self.zero_level)
        elif settings.zero_level is not None:
            raise InputError(f"zero_level is for linear frames, and {recording.file} is read as logarithmic")

    def file_views(self, views: Views, are_its_own: bool) -> Views:
        """In the file's pixels: its headers' views, or those of an imager whose panel it shows."""
        settings, (top, left, rows, columns) = self.settings, self.box_px
        center_px = views.center_px
        if not are_its_own:
            shape = (columns, rows) if settings.transpose else (rows, columns)
            if abs(shape[0] / shape[1] * views.shape[1] / views.shape[0] - 1) > _SAME_PROPORTIONS:
                raise InputError(
                    "the frames of {} are {}×{}, and the imager's panel has the proportions of {}×{}; give "
                    "the panel's place in them as crop_px in a profile".format(
                        self.recording.file, *shape, *views.shape
                    )
                )
            views = replace(views, field_radius_px=None).resized(shape)
            center_px = (left + (columns - 1) / 2, top + (rows - 1) / 2)
        elif settings.transpose:
            raise InputError(
                f"{self.recording.file} gives its own geometry, so the profile cannot transpose it"
            )
        vectors = views.vectors.copy()
        vectors[:, 2:] *= np.where([[settings.flip_horizontal], [settings.flip_vertical]], -1, 1)
        vectors = vectors[:, [0, 1, 3, 2]] if settings.transpose else vectors
        return replace(views, vectors=vectors, shape=self.recording.shape, center_px=center_px)

    def brightness(self, greys: Greys) -> Greys:
        """It rises with the dose. In linear frames it is in proportion to it."""
        return greys - self._black if self.is_air_bright else self._black - greys

    def cropped(self, greys: Greys) -> Greys:
        top, left, rows, columns = self.box_px
        return greys[top : top + rows, left : left + columns]

    def panel(self, greys: Greys, shape: tuple[int, int] | None) -> Greys:
        """The brightness of the panel alone, the right way round, at this size."""
        settings, panel = self.settings, self.brightness(self.cropped(greys))
        panel = (panel.T if settings.transpose else panel)[
            :: -1 if settings.flip_vertical else 1, :: -1 if settings.flip_horizontal else 1
        ]
        if shape is None:
            return panel
        method = Image.Resampling.NEAREST if settings.resampling == "nearest" else Image.Resampling.BOX
        return np.asarray(
            Image.fromarray(np.ascontiguousarray(panel)).resize(image_shape(shape)[::-1], method)
        )

    def attenuation(self, brightness: Greys) -> Attenuation:
        return -np.log(np.maximum(brightness, np.float32(_DARKEST))) if self.is_linear else -brightness

    def shown(self, greys: Greys, binning: int) -> Attenuation:
        """The panel's part of a file, in bins."""
        settings, (top, left, rows, columns) = self.settings, self.box_px
        greys = greys[top:, left:][: rows - rows % binning, : columns - columns % binning]
        binned = np.asarray(Image.fromarray(np.ascontiguousarray(greys)).reduce(binning))
        seen = self.attenuation(self.brightness(binned))
        box = open_box(seen) if settings.finds_blades else np.s_[:, :]
        shown = np.full_like(seen, np.nan)
        shown[box] = seen[box]
        if settings.field_radius_px is not None:
            down, right = (
                (np.arange(side // binning) + 0.5) * binning - side / 2 for side in (rows, columns)
            )
            shown[np.hypot(down[:, None], right) > settings.field_radius_px - binning] = np.nan
        return shown

    def resampled(self, index: int, file_from_image: Floats, shape: tuple[int, int]) -> Attenuation:
        """`file_from_image` takes the result's (column, row, 1) to the file's."""
        settings, (top, left, rows, columns) = self.settings, self.box_px
        is_nearest, zoom = (
            settings.resampling == "nearest",
            np.sqrt(abs(np.linalg.det(file_from_image[:2, :2]))),
        )
        # Photons add, so pixels are averaged before the logarithm.
        binning = 1 if is_nearest else min(max(int(zoom + 0.05), 1), rows, columns)
        shown = self.shown(self.recording[index], binning)

        # Pillow's coordinates start at a pixel's corner.
        to_binned = np.array([[1, 0, 0.5 - left], [0, 1, 0.5 - top], [0, 0, binning]])
        matrix = to_binned @ file_from_image @ np.array([[1, 0, -0.5], [0, 1, -0.5], [0, 0, 1]])
        matrix /= matrix[2, 2]
        if shown.shape == shape and np.abs((matrix - np.eye(3)) * (*shape[::-1], 1)).max() < 0.01:
            return shown
        method = Image.Resampling.NEAREST if is_nearest else Image.Resampling.BILINEAR
        picture = Image.fromarray(shown).transform(
            shape[::-1], Image.Transform.PERSPECTIVE, matrix.ravel()[:8].tolist(), method, fillcolor=np.nan
        )
        return np.array(picture)


def homographies(views: Views, file_views: Views, setup: Placement) -> Floats:
    """`[N, 3, 3]`, from the pixels of `views` to those of `file_views`.

    They are exact where the two share their source, and otherwise in the plane of the isocentre.
    """
    source, center, column_step, row_step = views.vectors_lps(setup).transpose(1, 0, 2)
    normal = np.cross(column_step, row_step)
    share = np.vecdot(views.isocenter_mm(setup) - source, normal) / np.vecdot(center - source, normal)
    share = np.ones((len(views), 1)) if views.parallel else share[:, None]
    corner = center - views.center_px[0] * column_step - views.center_px[1] * row_step
    points = np.stack([share * column_step, share * row_step, source + share * (corner - source)], axis=-1)
    matrices = file_views.matrices(setup)
    maps = matrices[..., :3] @ points
    maps[..., 2] += matrices[..., 3]
    return maps / maps[:, 2:, 2:]
