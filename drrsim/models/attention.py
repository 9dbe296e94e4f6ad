"""Post-norm transformer layers. Unlike torch's, they keep keys for later steps, and have a query and a value
of their own for LoRA to act on.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

_DROPOUT = 0.1
_FEED_FORWARD_WIDTHS = 4

Cache = dict[nn.Module, tuple[Tensor, Tensor]]
"""The keys and values that each attention has made so far."""


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))

    def forward(self, tokens: Tensor, keys: Tensor, values: Tensor, is_causal: bool = False) -> Tensor:
        queries = self._split(self.query(tokens))
        dropout = _DROPOUT * self.training
        mixed = functional.scaled_dot_product_attention(queries, keys, values, None, dropout, is_causal)
        return self.output(mixed.transpose(1, 2).flatten(2))

    def offer(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        return self._split(self.key(tokens)), self._split(self.value(tokens))

    def _split(self, tokens: Tensor) -> Tensor:
        return torch.unflatten(tokens, 2, (self.heads, -1)).transpose(1, 2)


class _Merge(nn.LayerNorm):
    def add(self, tokens: Tensor, change: Tensor) -> Tensor:
        return self(tokens + functional.dropout(change, _DROPOUT, self.training))


class EncoderLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention, self.after_attention = Attention(width, heads), _Merge(width)
        hidden = _FEED_FORWARD_WIDTHS * width
        self.feed = nn.Sequential(
            nn.Linear(width, hidden), nn.ReLU(), nn.Dropout(_DROPOUT), nn.Linear(hidden, width)
        )
        self.after_feed = _Merge(width)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = self.after_attention.add(tokens, self.attention(tokens, *self.attention.offer(tokens)))
        return self.after_feed.add(tokens, self.feed(tokens))


class DecoderLayer(EncoderLayer):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads)
        self.crossing, self.after_crossing = Attention(width, heads), _Merge(width)

    def forward(self, tokens: Tensor, memory: Tensor, cache: Cache) -> Tensor:  # type: ignore[override]
        """With an empty `cache` it takes any number of steps, and after that the next one alone."""
        keys, values = self.attention.offer(tokens)
        if is_first := self.attention not in cache:
            cache[self.crossing] = self.crossing.offer(memory)
        else:
            keys, values = (
                torch.cat(pair, dim=2) for pair in zip(cache[self.attention], (keys, values), strict=True)
            )
        cache[self.attention] = keys, values
        tokens = self.after_attention.add(tokens, self.attention(tokens, keys, values, is_first))
        tokens = self.after_crossing.add(tokens, self.crossing(tokens, *cache[self.crossing]))
        return self.after_feed.add(tokens, self.feed(tokens))
