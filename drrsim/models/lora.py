"""Low-rank adaptation: a few weights that are trained beside a network's own, which stay as they are."""

import torch
from torch import Tensor, nn

from drrsim.errors import InputError


class LowRank(nn.Module):
    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Parameter(torch.randn(rank, base.in_features).to(base.weight) / base.in_features**0.5)
        self.up = nn.Parameter(base.weight.new_zeros((base.out_features, rank)))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.base(inputs) + inputs @ self.down.T @ self.up.T


def attach(network: nn.Module, rank: int) -> dict[str, Tensor]:
    """To the query and value of every attention, or else to the head. Returns the new weights by name."""
    network.requires_grad_(False)
    names = [name for name, _ in network.named_modules() if name.endswith((".query", ".value"))] or ["head"]
    for name in names:
        base = network.get_submodule(name)
        assert isinstance(base, nn.Linear)
        network.set_submodule(name, LowRank(base, rank))
    return {name: weight for name, weight in network.named_parameters() if weight.requires_grad}


def merge(network: nn.Module, weights: dict[str, Tensor]) -> None:
    """Adds what `attach` gave to a plain network's own weights, after which it costs no time."""
    for name in {key.rpartition(".")[0] for key in weights}:
        change = weights[f"{name}.up"] @ weights[f"{name}.down"]
        own = network.get_parameter(f"{name}.weight")
        if change.shape != own.shape or not change.isfinite().all():
            raise InputError("the adapter is damaged, or belongs to another network")
        own.data += change.to(own)
