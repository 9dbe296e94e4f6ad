"""Optimisers, and the learning rate at each share of a run."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn, optim

from drrsim.data.recipes.learning import Training

_SGD_MOMENTUM = 0.9
_MUON_MOMENTUM = 0.9
# Jordan et al.'s quintic, which takes singular values to about 1 in five rounds.
_QUINTIC, _ROUNDS = (3.4445, -4.7750, 2.0315), 5
_LEAST_SIDE = 16


def optimizer_for(training: Training, network: nn.Module, precision: str) -> optim.Optimizer:
    settings: dict[str, Any] = {"lr": training.learning_rate, "weight_decay": training.weight_decay}
    if training.optimizer == "sgd":
        return optim.SGD(network.parameters(), momentum=_SGD_MOMENTUM, **settings)
    if training.optimizer == "muon":
        return Muon(network, torch.bfloat16 if precision.startswith("bf16") else torch.float32, **settings)
    kind = optim.Adam if training.optimizer == "adam" else optim.AdamW
    return kind(network.parameters(), foreach=True, **settings)


def learning_rate(training: Training, share: float) -> float:
    """Before any cut on a plateau."""
    schedule, (start, stop) = training.schedule, training.schedule.span
    fallen = min(max((share - start) / max(stop - start, 1e-9), 0), 1)
    left = {"cosine": (1 + math.cos(math.pi * fallen)) / 2, "linear": 1 - fallen}.get(schedule.kind, 1)
    risen = min(0.01 + share / schedule.warmup, 1) if schedule.warmup else 1
    return risen * (schedule.final_rate + left * (training.learning_rate - schedule.final_rate))


class Muon(optim.AdamW):
    """Orthogonalised momentum for the large convolutions, and AdamW for the rest.

    torch's own Muon takes only matrices. Steps are scaled to AdamW's usual size, so one rate serves both.
    """

    def __init__(self, network: nn.Module, dtype: torch.dtype, **settings: Any) -> None:
        super().__init__(network.parameters(), foreach=True, **settings)
        self._dtype = dtype

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    if weight.ndim == 4 and min(weight.shape[:2]) >= _LEAST_SIDE and weight.grad is not None:
                        self._move(weight, group["lr"], group["weight_decay"])
        super().step()
        return loss

    def _move(self, weight: Tensor, rate: float, decay: float) -> None:
        assert weight.grad is not None
        state = self.state[weight]
        if not state:
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
        ahead = weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - _MUON_MOMENTUM), _MUON_MOMENTUM)
        matrix = ahead.flatten(1)
        update = _orthogonalised(matrix.to(self._dtype)).reshape(weight.shape)
        weight.mul_(1 - rate * decay).add_(update, alpha=-0.2 * rate * max(matrix.shape) ** 0.5)
        # AdamW passes over a weight with no gradient.
        weight.grad = None


def _orthogonalised(matrix: Tensor) -> Tensor:
    linear, cubic, quintic = _QUINTIC
    matrix = matrix / matrix.norm().clamp(min=1e-12)
    for _ in range(_ROUNDS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(
            matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear
        )
    return matrix
