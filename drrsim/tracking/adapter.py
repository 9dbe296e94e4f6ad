"""What `finetune` adds to a run: one small file, beside the base's own weights."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from drrsim.arguments import readable_version
from drrsim.data.days import Day
from drrsim.data.recipes.imaging import Vector
from drrsim.io.paths import reading
from drrsim.tracking.run import ADAPTER, PatientRecord
from drrsim.tracking.scales import Scale

FORMAT_VERSION = 1


class Adapter(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)
    format_version: int = FORMAT_VERSION
    shots: int
    rank: int
    steps: int
    scale: Scale
    isocenter_mm: Vector
    position: str
    label_mean_mm: Vector
    """From the isocentre. This and the next are what the labels would give without fine-tuning."""
    base_offset_mm: Vector
    """The base model's mean error on the shots."""
    interval_mm: list[float] | None
    """For each step, from labelled frames that were not trained on, if there were enough."""
    last_frame: int
    """The last that was seen, or whose label was."""
    patient: PatientRecord | None = None
    """This and the rest are for simulated shots."""
    day: Day | None = None
    is_measured: bool = False
    """Whether a measured trace drove them."""

    def encoded(self, weights: dict[str, Tensor]) -> bytes:
        return save(
            {name: weight.detach().cpu() for name, weight in weights.items()},
            {"drrsim": self.model_dump_json()},
        )


def read_adapter(folder: Path) -> tuple[Adapter, dict[str, Tensor]] | None:
    path = folder / ADAPTER
    if not path.exists():
        return None
    with reading(path), safe_open(path, "pt") as file:
        adapter = Adapter.model_validate_json(file.metadata()["drrsim"])
        readable_version(path, adapter.format_version, FORMAT_VERSION)
        return adapter, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
