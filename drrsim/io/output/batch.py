"""Rendered views on the host, as the writers take them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drrsim.arguments import one_of
from drrsim.engine import Frames
from drrsim.engine.backends import Array, Backend
from drrsim.errors import InputError
from drrsim.geometry import Placement

LAYERS = ("image", "degraded", "label", "thickness", "line_integral", "counts", "labels", "thicknesses")
_CHANNELS = LAYERS[-2:]
_OPTION_BY_LAYER = {"degraded": "--degrade", **dict.fromkeys(_CHANNELS, "--structure")}
_PER_VIEW = ("target_px", "target_mm", "window")


@dataclass(frozen=True)
class Batch:
    layers: dict[str, NDArray[Any]]
    """Those of LAYERS that exist, each `[N, H, W]`. With structures, the last two are `[N, C, H, W]`."""
    facts: dict[str, NDArray[Any]]
    """Geometry, target and window, each `[N, ...]`."""

    @classmethod
    def from_frames(
        cls, frames: Frames, degraded: Array | None, patient: Placement, backend: Backend
    ) -> "Batch":
        def on_host(names: tuple[str, ...]) -> dict[str, NDArray[Any]]:
            arrays = {name: degraded if name == "degraded" else getattr(frames, name, None) for name in names}
            return {name: backend.to_numpy(array) for name, array in arrays.items() if array is not None}

        views = frames.views
        vectors = views.vectors_lps(patient).transpose(1, 0, 2)
        facts = {
            **{name: views.poses[name] for name in views.poses.dtype.names or ()},
            **on_host(_PER_VIEW),
            "truncated_share": frames.truncated_share,
            **dict(zip(("source_mm", "detector_mm", "column_step_mm", "row_step_mm"), vectors, strict=True)),
            "matrix": views.matrices(patient),
        }
        has_structures = len(frames.label_names) > (frames.label is not None)
        return cls(on_host(LAYERS if has_structures else LAYERS[: -len(_CHANNELS)]), facts)

    @classmethod
    def interleaved(cls, tubes: Sequence["Batch"], by_frame: dict[str, NDArray[Any]]) -> "Batch":
        """From a batch for each tube, and facts that the tubes of a frame share. The tube varies fastest."""

        def woven(parts: list[dict[str, NDArray[Any]]]) -> dict[str, NDArray[Any]]:
            stacks = {name: np.stack([part[name] for part in parts], axis=1) for name in parts[0]}
            return {name: stack.reshape(-1, *stack.shape[2:]) for name, stack in stacks.items()}

        return cls(woven([tube.layers for tube in tubes]), woven([by_frame | tube.facts for tube in tubes]))

    def __len__(self) -> int:
        return len(self.layers["image"])

    def layer(self, name: str | None) -> NDArray[Any]:
        """By default the picture."""
        name = self.picture_layer if name is None else one_of("layer", name, LAYERS)
        if name not in self.layers:
            raise InputError(f"there is no {name} layer without {_OPTION_BY_LAYER.get(name, '--target')}")
        return self.layers[name]

    @property
    def structure_labels(self) -> list[NDArray[Any]]:
        """`[N, H, W]` for each structure, without the target."""
        channels = [*self.layers["labels"].swapaxes(0, 1)] if "labels" in self.layers else []
        return channels[1:] if "label" in self.layers else channels

    @property
    def picture_layer(self) -> str:
        """The layer that looks like what the imager would record."""
        return "degraded" if "degraded" in self.layers else "image"
