"""A case's config, in the spellings that checkpoints have."""

import json
from functools import lru_cache
from typing import Any

import numpy as np

from rope_bench._cases.case import Case
from rope_bench._cases.resolve import vary
from rope_bench._cases.scaling import frequencies, rope_config
from rope_reference._families import families
from rope_reference._spellings import GEMMA_4

ALL_SPELLINGS = ("new", "old", "mixed")
LAYER_TYPE = "full_attention"  # of the one layer, for a module that asks
_KEPT_OUTSIDE = ("qk_rope_head_dim", "original_max_position_embeddings")


class Attributes(dict[str, Any]):
    """For a module that does not say whether it reads keys or attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the config has no {name!r}")
        return self[name]


def spelled(case: Case, spelling: str) -> dict[str, Any]:
    """rope_theta is at the top in the old spelling, beside rope_scaling, and in the mixed one."""
    config = rope_config(case)
    if spelling == "new":
        return config
    config["rope_theta"] = config["rope_parameters"].pop("rope_theta")
    if spelling == "mixed":
        return config
    block = config.pop("rope_parameters")
    if case.scaling != "proportional":
        config["partial_rotary_factor"] = block.pop("partial_rotary_factor")
    # Llama 3.1 was the first to write rope_type.
    if case.scaling not in ("llama3", "proportional"):
        block["type"] = block.pop("rope_type")
    return config | {"rope_scaling": None if block == {"type": "default"} else block}


def of_transformers(kind: Any, keys: dict[str, Any]) -> Any:
    """An instance of a family's config class. Raises ValueError if it reads the keys as another RoPE."""
    meant = _block_of(keys)
    # Some families keep these outside the block, with defaults that would win.
    own = {"qk_rope_head_dim": keys["head_dim"], **meant}
    beside = {key: own[key] for key in _KEPT_OUTSIDE if key in own and hasattr(kind, key)}
    if getattr(kind, "model_type", "") in GEMMA_4:
        beside["global_head_dim"] = keys["head_dim"]
    derived = isinstance(getattr(kind, "head_dim", None), property)
    settable = {key: value for key, value in keys.items() if not (derived and key == "head_dim")}
    config = kind(**settable, **beside).get_text_config()
    held = _block_of(config.to_dict())
    if changed := [key for key, value in meant.items() if held.get(key) != value]:
        raise ValueError(f"it reads these keys as another RoPE, with {changed[0]} = {held.get(changed[0])}")
    family = families().get(config.model_type)
    if family and family.sections and "mrope_section" not in held:
        # Its default sections fit one width alone. Text has one position on every axis, so any will do.
        share = 1.0 if held["rope_type"] == "proportional" else held["partial_rotary_factor"]
        each, rest = divmod(int(keys["head_dim"] * share) // 2, len(family.sections))
        block = config.rope_parameters.get(LAYER_TYPE, config.rope_parameters)
        block["mrope_section"] = [each] * (len(family.sections) - 1) + [each + rest]
    return config


def _block_of(config: dict[str, Any]) -> dict[str, Any]:
    """All its rope keys, as the new spelling has them."""
    block = config.get("rope_parameters") or config.get("rope_scaling") or {}
    outside = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key)}
    block = {"partial_rotary_factor": 1.0, **outside, **block.get(LAYER_TYPE, block)}
    block.setdefault("rope_type", block.pop("type", "default"))
    return block


@lru_cache(maxsize=4096)
def long_enough(case: Case, length: int) -> Case | None:
    """The same RoPE, with a config that allows that length. None if that would change its scaling."""
    if length <= rope_config(case)["max_position_embeddings"] or case.scaling == "dynamic":
        return case  # dynamic scaling is there to go past it
    parameters = json.loads(case.scaling_parameters or "{}") | {"max_position_embeddings": length}
    longer = vary(case, scaling_parameters=json.dumps(parameters))
    same = longer and np.array_equal(np.hstack(frequencies(longer)), np.hstack(frequencies(case)))
    return longer if same else None
