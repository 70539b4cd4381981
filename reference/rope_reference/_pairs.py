"""The rotation of pairs. It uses operators alone, so NumPy arrays and torch tensors both pass through."""

from typing import Any, Literal, NamedTuple, TypeAlias

Array: TypeAlias = Any  # a NumPy array or a torch tensor
Pairing: TypeAlias = Literal["half", "adjacent"]


class Factors(NamedTuple):
    """What multiplies a pair (u, v). The second output has its own factors, as in full-width tables."""

    cos: Array
    sin: Array
    second_cos: Array
    second_sin: Array

    def turn(self, u: Array, v: Array) -> tuple[Array, Array]:
        first = u * self.cos
        first -= v * self.sin
        second = u * self.second_sin
        second += v * self.second_cos
        return first, second

    def conjugated(self) -> "Factors":
        return Factors(self.cos, -self.sin, self.second_cos, -self.second_sin)

    def transposed(self) -> "Factors":
        return Factors(self.cos, -self.second_sin, self.second_cos, -self.sin)


def other_pairing(pairing: str) -> Pairing:
    return "half" if pairing == "adjacent" else "adjacent"


def pair_channels(pairing: str, start: int, pairs: int) -> tuple[slice, slice]:
    """The channels that hold every pair's first and second element."""
    stop = start + 2 * pairs
    if pairing == "half":
        return slice(start, start + pairs), slice(start + pairs, stop)
    if pairing == "adjacent":
        return slice(start, stop, 2), slice(start + 1, stop, 2)
    raise ValueError(f"pairing must be 'half' or 'adjacent', not {pairing!r}")
