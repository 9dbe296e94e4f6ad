"""TransUNet (Chen et al., 2021): a ResNet, then a vision transformer, then a U-Net's decoder."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from drrsim.arguments import whole
from drrsim.errors import InputError
from drrsim.models.shapes import MAX_DEPTH, check_images, depths

_TOKEN_PX = 16
_DROPOUT = 0.1
_NORM_EPSILON = 1e-6


class StandardisedConvolution(nn.Conv2d):
    """Each filter is used with zero mean and unit variance."""

    def forward(self, features: Tensor) -> Tensor:
        weight = functional.layer_norm(self.weight, self.weight.shape[1:])
        return functional.conv2d(features, weight, None, self.stride, self.padding)


def _normalised(inputs: int, outputs: int, side_px: int, groups: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        StandardisedConvolution(inputs, outputs, side_px, stride, side_px // 2, bias=False),
        nn.GroupNorm(groups, outputs, _NORM_EPSILON),
    )


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, groups: int, stride: int) -> None:
        super().__init__()
        narrow = outputs // 4
        self.main = nn.Sequential(
            _normalised(inputs, narrow, 1, groups),
            nn.ReLU(),
            _normalised(narrow, narrow, 3, groups, stride),
            nn.ReLU(),
            _normalised(narrow, outputs, 1, groups),
        )
        self.shortcut = (
            nn.Identity() if inputs == outputs else _normalised(inputs, outputs, 1, outputs, stride)
        )

    def forward(self, features: Tensor) -> Tensor:
        return (self.main(features) + self.shortcut(features)).relu()


def _stage(inputs: int, outputs: int, count: int, groups: int, stride: int) -> nn.Sequential:
    rest = (Bottleneck(outputs, outputs, groups, 1) for _ in range(count - 1))
    return nn.Sequential(Bottleneck(inputs, outputs, groups, stride), *rest)


def _decoding(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )


def _transformer_layer(width: int, heads: int) -> nn.Module:
    layer = nn.TransformerEncoderLayer(
        width, heads, 4 * width, _DROPOUT, "gelu", _NORM_EPSILON, batch_first=True, norm_first=True
    )
    # Only the feed-forward part drops out.
    layer.self_attn.dropout = layer.dropout1.p = 0
    return layer


class TransUNet(nn.Module):
    """Gives logits `[B, 1, H, W]` for grey images of `side_px`. `width` is that of the stem."""

    def __init__(
        self,
        *,
        side_px: int = 224,
        width: int = 64,
        blocks: Sequence[int] = (3, 4, 9),
        token_width: int = 768,
        layers: int = 12,
        heads: int = 12,
    ) -> None:
        super().__init__()
        self.side_px = whole("side_px", side_px, 2 * _TOKEN_PX, 2048)
        for name, value, multiple in (
            ("side_px", side_px, _TOKEN_PX),
            ("width", whole("width", width, 4, 256), 4),
            ("token_width", whole("token_width", token_width, 2, 2048), whole("heads", heads, 1, 64)),
        ):
            if value % multiple:
                raise InputError(f"{name} must be a multiple of {multiple}, not {value}")
        first, second, third = depths("blocks", blocks, 3)
        groups = width // 2
        self.encoder = nn.ModuleList(
            [
                nn.Sequential(_normalised(3, width, 7, groups, stride=2), nn.ReLU()),
                nn.Sequential(nn.MaxPool2d(3, 2, 1), _stage(width, 4 * width, first, groups, 1)),
                _stage(4 * width, 8 * width, second, groups, 2),
                _stage(8 * width, 16 * width, third, groups, 2),
            ]
        )
        self.embedding = nn.Conv2d(16 * width, token_width, 1)
        self.places = nn.Parameter(torch.zeros((side_px // _TOKEN_PX) ** 2, token_width))
        self.transformer = nn.Sequential(
            nn.Dropout(_DROPOUT),
            *(_transformer_layer(token_width, heads) for _ in range(whole("layers", layers, 1, MAX_DEPTH))),
            nn.LayerNorm(token_width, _NORM_EPSILON),
        )
        self.bridge = _decoding(token_width, 8 * width)
        # Each stage takes the last one's channels and a skip's.
        inputs, outputs = (16 * width, 8 * width, 3 * width, width), (4 * width, 2 * width, width, width // 4)
        self.decoder = nn.ModuleList(
            nn.Sequential(_decoding(wide, narrow), _decoding(narrow, narrow))
            for wide, narrow in zip(inputs, outputs, strict=True)
        )
        self.head = nn.Conv2d(outputs[-1], 1, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        check_images(images, 1, self.side_px)
        features, skips = images.expand(-1, 3, -1, -1), []
        for stage in self.encoder:
            skips.append(features := stage(features))
        grid = self.embedding(skips.pop())
        features = self.bridge(self.transformer(grid.flatten(2).mT + self.places).mT.reshape(grid.shape))
        for stage in self.decoder:
            features = functional.interpolate(features, scale_factor=2, mode="bilinear", align_corners=True)
            features = stage(torch.cat([features, skips.pop()], 1) if skips else features)
        return self.head(features)
