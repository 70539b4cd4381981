"""The keys and the rope tensors of a GGUF file. Neither the vocabulary nor any weight is loaded."""

import re
import struct
from pathlib import Path
from typing import Any

from rope_reference._spellings import Settings

_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_LONGEST_KEPT_ARRAY = 2048  # a list by layer is shorter, and a vocabulary is longer
_DAMAGE = (ValueError, KeyError, IndexError, OverflowError, RecursionError, struct.error)


def first_shard(path: Path) -> Path:
    return path.with_name(_SHARD.sub(r"-00001-of-\2", path.name))


def gguf_settings(path: Path) -> Settings:
    """Keys and tensors by their full names. A split model has its keys in the first shard."""
    settings, tensors = _contents(path := first_shard(path))
    split = _SHARD.search(path.name)
    for number in range(2, int(split[2]) + 1) if split and not tensors else ():
        shard = path.with_name(_SHARD.sub(rf"-{number:05}-of-\2", path.name))
        if not shard.exists():
            raise ValueError(f"{shard.name} is missing, and may hold the frequency factors")
        tensors |= _contents(shard)[1]
    if not split and not tensors and settings.get("split.count", 0) not in (0, 1):
        raise ValueError(
            "this is one shard of several: keep their names, which end as in -00001-of-00002.gguf"
        )
    return settings | tensors


def _contents(path: Path) -> tuple[Settings, Settings]:
    try:
        import gguf
    except ImportError:
        raise ValueError("reading GGUF needs the gguf package: pip install 'rope-bench[gguf]'") from None

    class Reader(gguf.GGUFReader):
        """The stock reader makes arrays for every token, and fails on a weight of a newer type."""

        def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
            order, data = "<" if self.endianess == gguf.GGUFEndian.LITTLE else ">", self.data.data
            if raw_type == gguf.GGUFValueType.ARRAY:
                member, count = struct.unpack_from(f"{order}IQ", data, orig_offs)
                if count > _LONGEST_KEPT_ARRAY:
                    end = orig_offs + 12
                    if member == gguf.GGUFValueType.STRING:
                        for _ in range(min(count, len(data))):
                            end += 8 + struct.unpack_from(f"{order}Q", data, end)[0]
                    else:
                        end += count * self.gguf_scalar_to_np[gguf.GGUFValueType(member)]().nbytes
                    return end - orig_offs, [], [], []
            return super()._get_field_parts(orig_offs, raw_type)

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            values = super()._get(offset, dtype, count, override_order)
            if len(values) < count:  # the stock reader goes on with what there is
                raise ValueError(f"it ends at byte {len(self.data)}")
            return values

        def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
            super()._build_tensors(start_offs, [field for field in fields if "rope" in field.name])

    tensors = {}
    try:
        reader = Reader(path)
        for tensor in reader.tensors:  # only types that NumPy lacks come as bytes
            packed = tensor.data.dtype.kind == "u"
            values = gguf.dequantize(tensor.data, tensor.tensor_type) if packed else tensor.data
            tensors[tensor.name] = values.ravel().tolist()
        # Free text need not be valid UTF-8, and says nothing about RoPE.
        wanted = [
            name for name in reader.fields if not re.match(r"tokenizer\.|general\.(?!architecture)", name)
        ]
        return {name: reader.fields[name].contents() for name in wanted}, tensors
    except _DAMAGE as error:
        raise ValueError(f"{path.name} is no GGUF file, or is cut short or damaged ({error})") from None
