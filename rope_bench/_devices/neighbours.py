"""The kernels that run before and after a timed launch on a GPU, in place of a model's own."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch.nn.functional import scaled_dot_product_attention

from rope_bench._devices.runtime import Launch, Layer

_WIDTH, _SMALL_WIDTH = 4096, 1024
# From about 256 tokens on a product is bound by arithmetic, so more would only make a sample longer.
_FEWEST_TOKENS, _MOST_TOKENS = 16, 256
_ROWS_AT_ONCE = 128  # of the weights; cuBLAS has its usual kernels for a multiple of it
_POOLED_CACHES, _MOST_CACHES_A_LAYER = 4, 2  # a layer with more weights has nothing left to push out
_QUERIES, _KEYS = (1, 8, 4, 128), (1, 8, 64, 128)


class Neighbours:
    """A layer reads its weights, which push other data out of the cache. Then it writes q, k and v.

    Right before the launch comes a product in cuBLAS, and right after it comes attention, as the kind of each
    neighbour changes what a launch costs.
    """

    def __init__(self, device: torch.device, cache_bytes: int, empty: Launch) -> None:
        self._device, self._cache_bytes, self._empty = device, cache_bytes, empty
        self._pool = self._filled(_POOLED_CACHES * cache_bytes // (2 * _WIDTH) + _ROWS_AT_ONCE, _WIDTH)
        self._inputs = self._filled(_MOST_TOKENS * _WIDTH)
        self._products = self._filled(_MOST_TOKENS * max(len(self._pool), _SMALL_WIDTH))
        self._project = self._product(self._filled(_SMALL_WIDTH, _SMALL_WIDTH), _FEWEST_TOKENS)
        self._queries, self._keys = self._filled(*_QUERIES), self._filled(*_KEYS)
        # Neither library can set itself up inside a graph.
        self._project()
        self._attend()

    def around(self, layers: Sequence[Layer], launches: bool) -> list[Launch]:
        """Each layer's steps in order, with or without its launch."""
        steps = [self._empty]
        for layer, weights in zip(layers, self._weights(layers), strict=False):
            launch = [layer.launch] if launches else []
            if layer.produce:
                read = self._product(weights, min(max(layer.tokens, _FEWEST_TOKENS), _MOST_TOKENS))
                steps += [read, layer.produce, self._project, *launch, self._attend]
            else:  # a cold launch would evict its neighbours' data, and be charged for that
                steps += [*launch, self._empty]
        return steps

    def _weights(self, layers: Sequence[Layer]) -> Iterator[torch.Tensor]:
        """Each layer's own, until the pool comes round to those that have long left the cache."""
        size = max((layer.weight_bytes for layer in layers), default=0)
        size = min(size, _MOST_CACHES_A_LAYER * self._cache_bytes)
        rows = _ROWS_AT_ONCE * max(1, size // self._pool[:_ROWS_AT_ONCE].nbytes)
        return itertools.cycle(part for part in self._pool.split(rows) if len(part) == rows)

    def _product(self, weights: torch.Tensor, tokens: int) -> Launch:
        rows, width = weights.shape
        x, product = self._inputs[: tokens * width], self._products[: tokens * rows]

        def multiply() -> None:
            torch.mm(x.view(tokens, width), weights.T, out=product.view(tokens, rows))

        return multiply

    def _attend(self) -> None:
        with torch.autocast(self._device.type, enabled=False):
            scaled_dot_product_attention(self._queries, self._keys, self._keys)

    def _filled(self, *shape: int) -> torch.Tensor:
        return torch.full(shape, 2.0**-5, dtype=torch.float16, device=self._device)
