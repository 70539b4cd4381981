"""Limits on the JSON and TOML that people hand us. Each raises a ValueError."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, AnyStr

_LARGEST_MIB = 64
DEEPEST = 64
TOO_DEEP = f"its lists and tables are nested more than {DEEPEST} deep"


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
        raise ValueError(TOO_DEEP) from None


def shallow(document: Any) -> Any:
    """The document, if it can be walked, compared and printed within Python's limit on recursion."""
    level = [document]
    for _ in range(DEEPEST + 1):
        # By identity, as a mapping from Python may hold itself.
        if not (nests := {id(item): item for item in level if isinstance(item, Mapping | list | tuple)}):
            return document
        level = [
            item for nest in nests.values() for item in (nest.values() if isinstance(nest, Mapping) else nest)
        ]
    raise ValueError(TOO_DEEP)
