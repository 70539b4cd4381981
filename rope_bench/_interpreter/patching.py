"""Replaces private attributes, and raises AttributeError where one has moved."""

from collections.abc import Callable
from typing import Any


def replace(owner: object, name: str, value: object) -> None:
    getattr(owner, name)
    setattr(owner, name, value)


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Send calls to `wrapper`, with the stock function as an extra first argument."""
    stock = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(stock, *args, **kwargs))
