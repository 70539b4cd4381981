"""A case's config, in the spellings that checkpoints have."""

import json
from functools import lru_cache
from typing import Any

import numpy as np

from rope_bench._cases.case import Case
from rope_bench._cases.resolve import vary
from rope_bench._cases.scaling import frequencies, rope_config

ALL_SPELLINGS = ("new", "old", "mixed")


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


@lru_cache(maxsize=4096)
def long_enough(case: Case, length: int) -> Case | None:
    """The same RoPE, with a config that allows that length. None if that would change its scaling."""
    if length <= rope_config(case)["max_position_embeddings"] or case.scaling == "dynamic":
        return case  # dynamic scaling is there to go past it
    parameters = json.loads(case.scaling_parameters or "{}") | {"max_position_embeddings": length}
    longer = vary(case, scaling_parameters=json.dumps(parameters))
    same = longer and np.array_equal(np.hstack(frequencies(longer)), np.hstack(frequencies(case)))
    return longer if same else None
