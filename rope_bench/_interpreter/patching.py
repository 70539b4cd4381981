"""How this process's interpreter is patched, and the state that the patches share. Needs no Triton."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


class StaticAssertionError(AssertionError):
    """A failed tl.static_assert."""


@dataclass
class State:
    mended: bool = False
    launches: int = 0
    stores: int = 0
    config: int = 0  # the autotune config to take
    configs: dict[int, str] = field(default_factory=dict)  # those that were on offer
    statements: set[tuple[str, int]] = field(default_factory=set)  # those that have run: file and line
    bfloat16_tested: bool = False
    bfloat16_problem: str | None = None


state = State()


def replace(owner: object, name: str, value: object) -> None:
    getattr(owner, name)  # raises if this private attribute has moved
    setattr(owner, name, value)


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Send calls to `wrapper`, with the stock function as an extra first argument."""
    stock = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(stock, *args, **kwargs))
