"""Restormer's published weights, from a file that the user has fetched under their own licence."""

import pickle

import torch

from drrsim.errors import InputError
from drrsim.io.paths import PathName, existing, reading
from drrsim.models.restormer import Restormer

_EMBEDDING, _OUTPUT = "patch_embed.proj.weight", "output.weight"
_LEVELS = ("encoder_level1", "encoder_level2", "encoder_level3", "latent")


def load_restormer(path: PathName, *, grey: bool = False) -> Restormer:
    """The file decides the channels and the sizes. Only tensors are read from it, and no code.

    `grey` folds a colour network into one that gives the mean of its channels for a grey image.
    """
    file = existing(path)
    with reading(file):
        try:
            stored = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise InputError(f"{file} holds more than tensors, or is not a torch file") from None
        weights = stored.get("params", stored) if isinstance(stored, dict) else {}
        if _EMBEDDING not in weights:
            raise InputError(f"{file} holds no Restormer, as it lacks {_EMBEDDING}")

        def depth(level: str) -> int:
            return len({key.split(".")[1] for key in weights if key.startswith(f"{level}.")})

        if grey:
            folded = weights[_EMBEDDING].sum(1, keepdim=True), weights[_OUTPUT].mean(0, keepdim=True)
            weights = {**weights, _EMBEDDING: folded[0], _OUTPUT: folded[1]}
        width, channels = weights[_EMBEDDING].shape[:2]
        model = Restormer(
            channels=channels,
            width=width,
            blocks=[*map(depth, _LEVELS)],
            refinement_blocks=depth("refinement"),
        )
        if extra := weights.keys() - model.state_dict().keys():
            raise InputError(
                f"{file} is another kind of Restormer, with {min(extra)}; take one that was trained to "
                "denoise, and so has no biases"
            )
        model.load_state_dict(weights)
    return model
