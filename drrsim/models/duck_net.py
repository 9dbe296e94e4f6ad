"""DUCK-Net (Dumitru, Peteleaza and Craciun, 2023), which Yan et al. use to segment the tumour."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

from drrsim.arguments import whole
from drrsim.models.shapes import MAX_CHANNELS, check_images, padded

_LEVELS = 5
_STRIP_PX = 6


def _unit(inputs: int, outputs: int, size: tuple[int, int] = (3, 3), dilation: int = 1) -> nn.Sequential:
    padding = dilation if size == (3, 3) else 0
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, 1, padding, dilation), nn.ReLU(), nn.BatchNorm2d(outputs)
    )


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.main = nn.Sequential(_unit(inputs, outputs), _unit(outputs, outputs))
        self.shortcut, self.norm = nn.Conv2d(inputs, outputs, 1), nn.BatchNorm2d(outputs)

    def forward(self, features: Tensor) -> Tensor:
        return self.norm(self.main(features) + self.shortcut(features).relu())


def _residuals(inputs: int, outputs: int, count: int) -> nn.Sequential:
    return nn.Sequential(*(Residual(outputs if place else inputs, outputs) for place in range(count)))


class Duck(nn.Module):
    """Six branches, each of which sees a neighbourhood of another size."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.before, self.after = nn.BatchNorm2d(inputs), nn.BatchNorm2d(outputs)
        dilated = [
            nn.Sequential(
                *(_unit(outputs if step else inputs, outputs, dilation=step + 1) for step in range(count))
            )
            for count in (3, 2)
        ]
        ends = (_STRIP_PX - 1) // 2, _STRIP_PX // 2
        strips = nn.Sequential(
            nn.ZeroPad2d((*ends, 0, 0)),
            _unit(inputs, outputs, (1, _STRIP_PX)),
            nn.ZeroPad2d((0, 0, *ends)),
            _unit(outputs, outputs, (_STRIP_PX, 1)),
        )
        self.branches = nn.ModuleList(
            [*dilated, *(_residuals(inputs, outputs, count) for count in (1, 2, 3)), strips]
        )

    def forward(self, features: Tensor) -> Tensor:
        normalised = self.before(features)
        return self.after(sum(branch(normalised) for branch in self.branches))


class DuckNet(nn.Module):
    """Gives logits `[B, 1, H, W]`. `width` is the filters of the first level."""

    def __init__(self, *, channels: int = 1, width: int = 17) -> None:
        super().__init__()
        self.channels = whole("channels", channels, 1, MAX_CHANNELS)
        widths = [whole("width", width, 1, 128) << level for level in range(_LEVELS + 1)]
        self.pyramid = nn.ModuleList(nn.Conv2d(*pair, 2, 2) for pair in pairwise([channels, *widths[1:]]))
        self.halvings = nn.ModuleList(nn.Conv2d(*pair, 2, 2) for pair in pairwise(widths))
        self.encoder = nn.ModuleList([Duck(channels, width), *(Duck(own, own) for own in widths[1:-1])])
        self.bottom = nn.Sequential(
            _residuals(widths[-1], widths[-1], 2), _residuals(widths[-1], widths[-2], 2)
        )
        self.decoder = nn.ModuleList(Duck(*pair) for pair in pairwise([*widths[-2::-1], width]))
        self.head = nn.Conv2d(width, 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        check_images(images, self.channels)
        features = side = padded(images, 2**_LEVELS)
        skips = []
        for block, halve, halve_side in zip(self.encoder, self.halvings, self.pyramid, strict=True):
            skips.append(block(features))
            side = halve_side(side)
            features = halve(skips[-1]) + side
        features = self.bottom(features)
        for block in self.decoder:
            features = block(functional.interpolate(features, scale_factor=2) + skips.pop())
        return self.head(features)[..., : images.shape[2], : images.shape[3]]
