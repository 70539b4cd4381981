"""A dump's tensors as they were given, before it is known which axes they have."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from rope_bench._errors import UsageError
from rope_bench._recordings.dump import Dump, Reader
from rope_bench._recordings.files import Stored
from rope_bench._recordings.shapes import Heads, arranged, position_grid
from rope_bench._stages.explanation import Explanation
from rope_bench._stages.rotation.probes.spans import spans_of
from rope_bench._stages.stage import dtype_name

_FEW = 16  # tokens and heads


@dataclass(frozen=True)
class Given:
    before: Stored
    after: Stored
    positions: torch.Tensor | None
    order: str

    def dump(self, heads: Heads) -> Dump:
        before, after = map(Reader, arranged(self.before, self.after, self.order, heads))
        first = torch.tensor(0) if self.positions is None else self.positions
        positions = position_grid(first, *before.shape[:2])
        return Dump(before, after, positions, int(positions.max()) + 1)

    def refuse_misread_bytes(self, heads: Heads) -> None:
        """Bare bytes do not say what they hold, and misread ones look like a broken port."""
        openers = arranged(self.before, self.after, self.order, heads)
        few = [each()[:1, -_FEW:, :_FEW].cpu().contiguous() for each in openers]
        if (dtype := few[0].dtype) != few[1].dtype or _is_rotation(*few):
            return
        swapped = [x.view(torch.uint8).unflatten(-1, (-1, x.itemsize)).flip(-1).flatten(-2) for x in few]
        readings = {
            "they are big-endian: save them little-endian, or as npy": [x.view(dtype) for x in swapped]
        }
        if dtype.itemsize == 2:
            other = torch.float16 if dtype == torch.bfloat16 else torch.bfloat16
            readings[f"they hold {dtype_name(other)}, not {dtype_name(dtype)}"] = [x.view(other) for x in few]
        for words, pair in readings.items():
            if _is_rotation(*pair):
                raise UsageError(
                    f"the bytes of {self.before.name} and {self.after.name} are misread: {words}"
                )

    def other_order(self, heads: Heads, is_right: Callable[[Dump], bool]) -> Explanation | None:
        """A wrong --order looks just like a port that takes its heads for its tokens."""
        for order in ("bshd", "bhsd", "sbhd"):
            with suppress(UsageError):
                other = replace(self, order=order).dump(heads)
                if order != self.order and other.positions.any() and is_right(other.sample):
                    break
        else:
            return None
        own, count = self.dump(heads).before.shape[2], other.before.shape[2]
        if count in heads.counts and own not in heads.counts:
            raise UsageError(
                f"as {self.order}, the tensors do not have the model's {count} heads; give --order {order}"
            )
        sentence = (
            f"it is right only if its axes are {order}, not {self.order}. If they are, give --order {order}"
        )
        return Explanation(
            "layout", "other-order", f"{sentence}; if not, positions count along the wrong axis"
        )


def _is_rotation(before: torch.Tensor, after: torch.Tensor) -> bool:
    return bool(spans_of(before.double(), after.double(), dtype_name(before.dtype)))
