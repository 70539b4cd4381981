"""Limits on the JSON, TOML and configs that people hand us. Each raises a ValueError."""

from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, AnyStr, TypeAlias

import numpy as np

# A mapping as in config.json, or an object: one with to_dict, a dataclass or a SimpleNamespace.
Config: TypeAlias = Mapping[str, Any] | object
_LARGEST_MIB = 64
_DEEPEST = 64
_TOO_DEEP = f"its lists and tables are nested more than {_DEEPEST} deep"


def small_file(path: Path) -> bytes:
    """A file of weights that is named by mistake is not loaded."""
    with path.open("rb") as file:
        content = file.read(_LARGEST_MIB * 2**20 + 1)
    if len(content) > _LARGEST_MIB * 2**20:
        raise ValueError(f"it is too large to hold settings: the limit is {_LARGEST_MIB} MiB")
    return content


def parsed(parse: Callable[[AnyStr], Any], text: AnyStr) -> Any:
    try:
        return shallow(parse(text))
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def config_mapping(config: Any) -> Mapping[str, Any]:
    """A config as config.json would hold it, from a mapping or a config object."""
    if not isinstance(config, Mapping | type):
        if callable(getattr(config, "to_dict", None)):
            config = config.to_dict()
        elif is_dataclass(config) or isinstance(config, SimpleNamespace):
            config = vars(config)
    if not isinstance(shallow(config), Mapping):
        kind = "a class" if isinstance(config, type) else type(config).__name__
        raise ValueError(f"a config must be a mapping, as in config.json, or a config object, not {kind}")
    return {key: _without_numpy(value) for key, value in config.items()}


def _without_numpy(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: _without_numpy(item) for key, item in value.items()}
    return list(map(_without_numpy, value)) if isinstance(value, list | tuple) else value


def shallow(document: Any, depth: int = 0) -> Any:
    """The document, if it can be walked, compared and printed within Python's limit on recursion."""
    if isinstance(document, Mapping | list | tuple):
        if depth == _DEEPEST:
            raise ValueError(_TOO_DEEP)
        for item in document.values() if isinstance(document, Mapping) else document:
            shallow(item, depth + 1)
    return document
