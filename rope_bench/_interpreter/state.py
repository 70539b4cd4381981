"""What is known about this process's interpreter. Needs no Triton."""

from dataclasses import dataclass

# Each program instance costs about the same, however small its tile.
MAX_PROGRAMS = 1024


class StaticAssertionError(AssertionError):
    """A failed tl.static_assert."""


@dataclass
class State:
    mended: bool = False
    launches: int = 0
    stores: int = 0
    bfloat16_tested: bool = False
    bfloat16_fault: str | None = None


state = State()
