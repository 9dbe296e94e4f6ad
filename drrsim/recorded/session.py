"""The recordings of an imager's tubes, paired in time and posed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drrsim.arguments import Floats, finite
from drrsim.data.recipes.profile import Conversion, Profile
from drrsim.errors import InputError
from drrsim.geometry import Imager, Placement, Setup, Views
from drrsim.geometry.views import ANGLES
from drrsim.io.paths import PathName
from drrsim.io.recordings import Recording, read_frames
from drrsim.recorded.conversion import Attenuation, Converter, homographies
from drrsim.recorded.logs import Table, rows_of
from drrsim.recorded.timing import MISSING, check_in_step, paired, times_s_of

# A source this far from the imager's still sees the target's surroundings alike.
_MOST_TURN_DEG, _MOST_DISTANCE_SHARE = 1.5, 0.03
# A log may round its angles to this.
_SAME_ANGLE_DEG = 0.1


class Session:
    """`frames` has a path or a `Recording` for each tube of `imager`, whose pixels the frames are brought to.

    Times and angles come from `geometry`, a CSV, or else from DICOM headers, or else from `fps` and
    `angles_deg`, such as {"couch_deg": 0}. `kv_offset_deg` is added to a stated gantry angle. `profile` and
    `geometry` are one for all tubes, or a list. With no `imager`, the headers give it. Without
    `uses_isocenter`, a header's isocentre is taken to be that of `setup`.
    """

    def __init__(
        self,
        frames: Sequence[PathName | Recording],
        imager: Imager | None,
        setup: Placement,
        *,
        profile: PathName | Profile | Sequence[PathName | Profile] | None = None,
        geometry: PathName | Sequence[PathName] | None = None,
        fps: float | None = None,
        angles_deg: Mapping[str, float] | None = None,
        usual_deg: Mapping[str, float] | None = None,
        kv_offset_deg: float = 0,
        uses_isocenter: bool = True,
    ) -> None:
        frames = [frames] if isinstance(frames, str | PathLike | Recording) else frames
        self.tubes = imager.tubes if imager else tuple(range(1, len(frames) + 1))
        if len(frames) != len(self.tubes):
            raise InputError(
                f"name the frames of each of the tubes {self.tubes}, in that order, not of {len(frames)}"
            )
        for name in {**(angles_deg or {}), **(usual_deg or {})}:
            if name not in ANGLES:
                raise InputError(f"{name!r} is no angle; they are {', '.join(ANGLES)}")
        recordings = [one if isinstance(one, Recording) else read_frames(one) for one in frames]
        profiles = [one and Profile.load(one).frames for one in self._for_each_tube("profile", profile)]
        self.converters = [
            Converter(one, own or Conversion()) for one, own in zip(recordings, profiles, strict=True)
        ]
        self.setup = Setup(finite("isocenter", setup.isocenter, (3,)), setup.position)
        paths = self._for_each_tube("geometry", geometry)
        tables = [
            {} if path is None else rows_of(path, one, tube)
            for path, one, tube in zip(paths, recordings, self.tubes, strict=True)
        ]
        self.time_s, self.frames = paired(
            [
                times_s_of(one, table.get("time_s"), fps)
                for one, table in zip(recordings, tables, strict=True)
            ],
            keeps_clock=any("time_s" in table for table in tables),
        )
        if fps is not None:
            check_in_step(recordings)
        offset_deg = float(finite("the kV offset", kv_offset_deg, ()))
        self.has_own_geometry = all(one.has_geometry for one in recordings)
        columns = self._logged_angles(paths, tables)
        in_files = {*ANGLES} if self.has_own_geometry else {*columns}
        self.given = in_files.union(angles_deg or {})
        """Those of the angles that something states. The others are those of `usual_deg`, or 0."""
        if twice := in_files.intersection(angles_deg or {}):
            raise InputError(
                f"the frames state their own {min(twice).removesuffix('_deg')} angle; leave it out"
            )

        if self.has_own_geometry or imager is None:
            own = self._stated_views(recordings, offset_deg, uses_isocenter)
            if columns:
                # The table replaces the headers' angles, and leaves their panels as they are.
                poses = own[0].poses if imager is None else self._matched(imager, own).poses[:: len(own)]
                turns = {
                    name: angles + offset_deg * (name == "gantry_deg") - poses[name]
                    for name, angles in columns.items()
                }
                own = [views.turned(**turns) for views in own]
            self.views = own[0] if imager is None else self._matched(imager, own)
        else:
            stated: dict[str, Any] = {**(usual_deg or {}), **columns, **(angles_deg or {})}
            gantry, couch, pitch, roll = (stated.get(name, 0) for name in ANGLES)
            gantry = np.zeros(len(self)) + gantry + offset_deg
            self.views = imager.views(gantry, couch, pitch, roll)
            own = [self.views[place :: len(self.tubes)] for place in range(len(self.tubes))]
        for place, table in enumerate(tables):
            # A tube that fires later than the first has turned a little further.
            lags = {
                name: table[name][self._nearest(place)] - columns[name] for name in columns if name in table
            }
            if any(lag_deg.any() for lag_deg in lags.values()):
                own[place] = own[place].turned(**lags)
        own = [self._displaced(place, own[place], table) for place, table in enumerate(tables)]
        self.file_views = [
            converter.file_views(views, self.has_own_geometry)
            for converter, views in zip(self.converters, own, strict=True)
        ]
        """For each tube, the view of each step in its files' own pixels."""
        self._maps = imager and [
            homographies(self.views[place :: len(self.tubes)], views, self.setup)
            for place, views in enumerate(self.file_views)
        ]

    def __len__(self) -> int:
        return len(self.time_s)

    def views_at(self, step: int) -> Views:
        return self.views[step * len(self.tubes) : (step + 1) * len(self.tubes)]

    def absence(self, step: int) -> str | None:
        lacking = [
            tube for tube, frame in zip(self.tubes, self.frames[step], strict=True) if frame == MISSING
        ]
        return f"no frame from tube {lacking[0]}" if lacking else None

    def line_integrals(self, step: int) -> Attenuation:
        """`[tubes, H, W]` on the imager's pixels, up to a gain and an offset. NaN is hidden."""
        if not self._maps or self.absence(step):
            raise InputError(self.absence(step) or "with no imager, the frames have no common pixels")
        parts = zip(self.converters, self.frames[step], self._maps, strict=True)
        return np.stack([one.resampled(frame, maps[step], self.views.shape) for one, frame, maps in parts])

    def _for_each_tube(self, name: str, given: object) -> list[Any]:
        items = [*given] if isinstance(given, list | tuple) else [given]
        if len(items) not in (1, len(self.tubes)):
            raise InputError(
                f"give one {name}, or one for each of the {len(self.tubes)} tubes, not {len(items)}"
            )
        return items * (len(self.tubes) // len(items))

    def _nearest(self, place: int) -> NDArray[np.int64]:
        """The tube's frame at each step, or its last before."""
        return np.maximum.accumulate(self.frames[:, place]).clip(0)

    def _logged_angles(self, paths: list[PathName], tables: list[Table]) -> dict[str, Floats]:
        """Each step's, from the first tube that has a frame there and a log with that angle."""
        columns = {}
        for name in ANGLES:
            places = [place for place, table in enumerate(tables) if name in table]
            for place in places[1:]:
                self._check_agreement(name, (places[0], place), paths, tables)
            if places:
                values = np.array([tables[place][name][self._nearest(place)] for place in places])
                columns[name] = values[(self.frames[:, places] != MISSING).argmax(axis=1), range(len(self))]
        return columns

    def _check_agreement(
        self, name: str, places: tuple[int, int], paths: list[PathName], tables: list[Table]
    ) -> None:
        """Tubes that fire in turn may differ by what the machine turns between two frames."""
        frames = self.frames[:, places]
        frames = frames[(frames != MISSING).all(axis=1)]
        logs_deg = [tables[place][name] for place in places]
        first_deg, second_deg = (log_deg[own] for log_deg, own in zip(logs_deg, frames.T, strict=True))
        turns_deg = np.abs(
            _shortest_deg(np.diff(logs_deg[0], prepend=logs_deg[0][0], append=logs_deg[0][-1]))
        )
        slack_deg = _SAME_ANGLE_DEG + np.maximum(turns_deg[:-1], turns_deg[1:]).clip(0, _MOST_TURN_DEG)
        for step in np.flatnonzero(np.abs(_shortest_deg(second_deg - first_deg)) > slack_deg[frames[:, 0]])[
            :1
        ]:
            first, second = (f"{paths[place]} gives tube {self.tubes[place]}" for place in places)
            raise InputError(
                f"at {self.converters[places[0]].recording.name(frames[step, 0])}, {first} a {name} of "
                f"{first_deg[step]:g}, and {second} one of {second_deg[step]:g}. The tubes share one "
                "gantry and one table, so give the machine's angle in each log, or in only one"
            )

    def _stated_views(
        self, recordings: list[Recording], offset_deg: float, uses_isocenter: bool
    ) -> list[Views]:
        for one in recordings:
            if one.position not in (None, self.setup.position):
                raise InputError(
                    f"{one.file} is of a patient who lies {one.position}, not {self.setup.position}"
                )
        return [
            one.views(self.setup if uses_isocenter else None, offset_deg)[self._nearest(place)]
            for place, one in enumerate(recordings)
        ]

    def _displaced(self, place: int, views: Views, table: Table) -> Views:
        """A panel sags as the gantry turns."""
        vectors = views.vectors.copy()
        for name, axis, sign in (("panel_u_mm", 2, 1), ("panel_v_mm", 3, -1)):
            if name in table:
                along = vectors[:, axis] / np.linalg.norm(vectors[:, axis], axis=1, keepdims=True)
                vectors[:, 1] += sign * table[name][self._nearest(place), None] * along
        return replace(views, vectors=vectors)

    def _matched(self, imager: Imager, own: list[Views]) -> Views:
        """The imager's poses that put its sources where the headers have them."""
        poses, sources_mm = own[0].poses, [views.vectors_in_room()[:, 0] for views in own]
        x, _, z = imager.vectors[0, 0]
        gantry_deg = np.degrees(np.arctan2(sources_mm[0][:, 0], sources_mm[0][:, 2]) - np.arctan2(x, z))
        gantry_deg = gantry_deg.round(6) % 360 * imager.on_gantry
        couch_deg, pitch_deg, roll_deg = (poses[name] for name in ANGLES[1:])
        views = imager.views(gantry_deg, couch_deg, pitch_deg, roll_deg, poses["shift_mm"])
        is_whole = (self.frames != MISSING).all(axis=1)
        for place, tube in enumerate(self.tubes):
            expected_mm, stated_mm = views.vectors[place :: len(self.tubes), 0], own[place].vectors[:, 0]
            lengths_mm = np.linalg.norm([expected_mm, stated_mm], axis=-1)
            turns_deg = np.degrees(
                np.arccos((np.vecdot(expected_mm, stated_mm) / lengths_mm.prod(axis=0)).clip(-1, 1))
            )
            is_off = (turns_deg > _MOST_TURN_DEG) | (
                np.abs(lengths_mm[1] / lengths_mm[0] - 1) > _MOST_DISTANCE_SHARE
            )
            for step in np.flatnonzero(is_off & is_whole)[:1]:
                raise InputError(
                    f"{self.converters[place].recording.name(self.frames[step, place])} is not of tube "
                    f"{tube}: its source is {lengths_mm[1, step]:.0f} mm from the isocentre and "
                    f"{turns_deg[step]:.1f}° from that tube's, which is {lengths_mm[0, step]:.0f} mm from "
                    "it. Are the tubes in order?"
                )
        return views


def _shortest_deg(turns_deg: Floats) -> Floats:
    return (turns_deg + 180) % 360 - 180
