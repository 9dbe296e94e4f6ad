"""The frames to match, from arrays, from drrsim's own results, or from a machine's files."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from drrsim.arguments import finite, is_tensor, one_of, refuse_gradient, whole
from drrsim.engine import Frames
from drrsim.errors import InputError, refuse_unused
from drrsim.geometry import Imager, Setup, Views
from drrsim.geometry.transforms import lps_from_table
from drrsim.io.frames import Recording
from drrsim.io.paths import PathName, expanded
from drrsim.recorded.session import FrameOptions, Session, read_recordings
from drrsim.registration.levels import window_of
from drrsim.registration.similarity import Images
from drrsim.simulation.radiographs import Frame, Radiographs
from drrsim.simulation.reading import is_simulated, read_rendered
from drrsim.simulation.views import ChosenImager

MAX_VIEWS = 1024
# Of a recording whose pose changes, this many steps are taken by default.
_USUAL_STEPS = 8


class Shots(NamedTuple):
    images: Images
    """`[N, H, W]`. They rise with the attenuation, and are NaN where unknown."""
    views: Views
    setup: Setup
    """That to which the views refer."""
    inputs: Sequence[Path] = ()

    def views_in(self, setup: Setup) -> Views:
        """The same rays through the CT, for a renderer with another isocentre or position."""
        to_lps, vectors = lps_from_table(self.views.setup(setup)), self.views.vectors_lps(self.setup)
        vectors[:, :2] -= to_lps[:3, 3]
        return replace(self.views, vectors=vectors @ to_lps[:3, :3])


def open_shots(
    images: Any,
    views: Views | None,
    setup: Setup,
    frame: ArrayLike | None,
    imager: PathName | Imager | None = None,
    tubes: ArrayLike | None = None,
    **recorded: Any,
) -> Shots:
    """`setup` is for frames that state none. `recorded` are fields of `FrameOptions`."""
    for name in recorded:
        one_of("argument", name, ["imager", "tubes", *FrameOptions._fields])
    options = FrameOptions(**recorded)
    first = images[0] if isinstance(images, list | tuple) and images else images
    path = expanded(first) if isinstance(first, str | PathLike) else None
    is_saved = path is not None and is_simulated(path)
    is_recorded = isinstance(first, str | PathLike | Recording) and not is_saved
    if is_recorded or is_saved or isinstance(images, Radiographs | Session):
        refuse_unused("is for arrays; these frames have their own geometry, or take `imager=`", views=views)
    else:
        refuse_unused("is for a sequence or for files", frame=frame)
    if is_recorded:
        return _recorded(images, setup, frame, imager, tubes, options)
    options.refuse("is for recorded files")
    refuse_unused("is for recorded files", imager=imager, tubes=tubes)
    if isinstance(images, Session):
        return _of_session(images, frame)
    if isinstance(images, Radiographs):
        return _of_frames([images[step] for step in _steps(images.views, len(images), frame)], setup)
    if isinstance(first, Frame):
        refuse_unused("is for arrays; a `Frame` has its own", views=views)
        return _of_frames([first] if first is images else images, setup)
    if path is not None:
        if first is not images and len(images) > 1:
            raise InputError(f"{path} holds all its tubes, so name it alone")
        saved = read_rendered(path)
        chosen = _steps(saved.views, len(saved.time_s), frame)
        rows = np.arange(len(saved.views)).reshape(len(saved.time_s), -1)[chosen]
        stack = np.concatenate([*map(saved.images_of, chosen)])
        return _of_array(stack, saved.views[rows], saved.setup)._replace(inputs=saved.inputs)
    if isinstance(images, Frames):
        images, views = images.image, images.views if views is None else views
    return _of_array(images, views, setup)


def _of_frames(frames: Sequence[Frame], setup: Setup) -> Shots:
    views = Views.joined([one.views for one in frames])
    return _of_array(np.concatenate([one.recorded for one in frames]), views, frames[0].setup or setup)


def _steps(views: Views, count: int, frame: ArrayLike | None) -> list[int]:
    """By default the first, or several if the imager moves."""
    if frame is not None:
        if not 0 < np.size(frame) <= MAX_VIEWS:
            raise InputError(f"`frame=` must be one number, or up to {MAX_VIEWS:,}")
        return [whole("`frame=`", one, -count, count - 1) % count for one in np.ravel(frame).tolist()]
    vectors = views.vectors.reshape(count, -1)
    if np.abs(vectors - vectors[0]).max() < 1:
        return [0]
    return np.unique(np.linspace(0, count - 1, _USUAL_STEPS).round().astype(int)).tolist()


def _of_array(images: Any, views: Views | None, setup: Setup) -> Shots:
    if not isinstance(views, Views) or not 0 < len(views) <= MAX_VIEWS:
        raise InputError(
            f"an array of images needs its `views`, from imager.views(...): 1 to {MAX_VIEWS:,} of them"
        )
    each = images if isinstance(images, list | tuple) else [images]
    try:
        array = np.stack([*map(_on_host, each)]) if each is images else _on_host(images)
    except ValueError:
        raise InputError("the images must all have one size") from None
    shape = (len(views), *views.shape)
    if array.dtype.kind not in "iuf":
        raise InputError(
            f"images must be line integrals as floats, or frames as whole numbers, not {array.dtype}"
        )
    if array.shape not in (shape, (*shape, 3), (shape[0], 1, *shape[1:]), *[shape[1:]] * (len(views) == 1)):
        raise InputError(f"the images must be {list(shape)} for these views, not {list(array.shape)}")
    with np.errstate(over="ignore"):
        greys = (
            (array.mean(axis=-1) if array.shape == (*shape, 3) else array).reshape(shape).astype(np.float32)
        )
    greys[~np.isfinite(greys)] = np.nan
    if views.field_radius_px is not None:
        greys[:, ~views.field_mask()] = np.nan
    return Shots(greys if array.dtype.kind == "f" else -greys, views, setup)


def _on_host(array: Any) -> np.ndarray[Any, Any]:
    refuse_gradient("`images`", array)
    if is_tensor(array):
        array = array.detach().cpu()
        return (array.float() if array.is_floating_point() else array).numpy()
    return np.asarray(array.get() if hasattr(array, "__cuda_array_interface__") else array)


def _recorded(
    paths: Any,
    setup: Setup,
    frame: ArrayLike | None,
    imager: PathName | Imager | None,
    tubes: ArrayLike | None,
    options: FrameOptions,
) -> Shots:
    recordings = read_recordings(paths)
    chosen = None if imager is None else ChosenImager.of(imager, tubes)
    if chosen is None:
        refuse_unused("needs `imager=`", tubes=tubes)
        for one in (one for one in recordings if not one.has_geometry):
            raise InputError(f"{one.file} does not state its geometry; give `imager=`")
    machine = chosen.imager if chosen else None
    # One tube takes its views one after another, so those are not paired in time.
    groups = [recordings] if machine and len(machine.tubes) > 1 else [[one] for one in recordings]

    def for_each(name: str, given: Any) -> list[Any]:
        each = [*given] if len(groups) > 1 and isinstance(given, list | tuple | np.ndarray) else [given]
        if len(each) not in (1, len(groups)):
            raise InputError(
                f"give one `{name}=`, or one for each of the {len(groups)} recordings, not {len(each)}"
            )
        return each * (len(groups) // len(each))

    parts, angles = [], ("gantry_deg", "couch_deg")
    own_options = {name: for_each(name, getattr(options, name)) for name in (*angles, "geometry", "profile")}
    for place, group in enumerate(groups):
        own = {name: given[place] for name, given in own_options.items()}
        own |= {
            name: finite(f"`{name}=`", np.squeeze(own[name]), ()) for name in angles if own[name] is not None
        }
        # Times serve only to pair the tubes.
        if options.fps is None and own["geometry"] is None and all(one.time_s is None for one in group):
            own["fps"] = 1
        parts.append(_of_session(options._replace(**own).open(group, machine, setup, None), frame))
    inputs = [path for part in parts for path in part.inputs] + [*(chosen.inputs if chosen else ())]
    return _joined(parts)._replace(inputs=inputs)


def _of_session(session: Session, frame: ArrayLike | None) -> Shots:
    """In the files' own pixels, which nothing has blurred."""
    whole_steps = np.array([step for step in range(len(session)) if not session.absence(step)], int)
    if frame is None and whole_steps.size:
        steps = whole_steps[_steps(session.file_views[0][whole_steps], len(whole_steps), None)].tolist()
    else:
        steps = _steps(session.file_views[0], len(session), frame)
    parts = []
    for step in steps:
        if absence := session.absence(step):
            raise InputError(f"frame {step} has {absence}")
        for converter, views, index in zip(
            session.converters, session.file_views, session.frames[step], strict=True
        ):
            top, left, *shape = converter.box_px
            image, own = (
                converter.shown(converter.recording[index], 1),
                window_of(views[step], top, left, shape),
            )
            if (radius_px := session.views.field_radius_px) and converter.settings.field_radius_px is None:
                image[
                    ~replace(
                        own, field_radius_px=radius_px * max(shape) / max(session.views.shape)
                    ).field_mask()
                ] = np.nan
            parts.append(Shots(image[None], own, session.setup))
    return _joined(parts)._replace(inputs=session.files)


def _joined(parts: list[Shots]) -> Shots:
    """Smaller images are padded."""
    shape = np.max([part.views.shape for part in parts], axis=0).tolist()
    images = np.full((sum(len(part.views) for part in parts), *shape), np.nan, np.float32)
    for padded, image in zip(images, (image for part in parts for image in part.images), strict=True):
        padded[: image.shape[0], : image.shape[1]] = image
    views = Views.joined([window_of(part.views, 0, 0, shape).centered() for part in parts])
    return Shots(images, views, parts[0].setup)
