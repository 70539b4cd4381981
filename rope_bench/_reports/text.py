"""Numbers and users' text, as every report shows them."""

import math
import re
from collections.abc import Sequence

ABSENT = "–"
NUMBER = r"(?<![\w.])-?\d[\d.,]*(?:e[-+]?\d+)?"  # but not the digits of a name, such as float16
STATUS_WORDS = {
    "pass": "passed",
    "fail": "wrong",
    "error": "raised",
    "crash": "crashed",
    "timeout": "timed out",
    "xfail": "known failure",
    "unsupported": "unsupported",
}
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*[mK]")


def printable(text: str) -> str:
    """Colour codes dropped and control characters spelled out, so that nothing that shows it acts on them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in _COLOUR_CODE.sub("", text))


def one_line(text: str, limit: int | None = None) -> str:
    line = printable(text).replace("\n", " ")
    return line if limit is None or len(line) <= limit else line[: limit - 1] + "…"


def measure(value: float) -> str:
    """Three significant digits, or every digit before the point."""
    if math.isnan(value):
        return ABSENT
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def error_size(value: float) -> str:
    return ABSENT if math.isnan(value) else f"{value:.2g}"


def ratio(value: float) -> str:
    """A ratio to a limit. One that is over the limit never reads as 1.00."""
    if math.isnan(value):
        return ABSENT
    if value >= 9999.5:
        return f"{value:.0e}"
    return measure(max(value, 1.01)) if value > 1 else f"{value:.2f}"


def percent_change(ratio: float) -> str:
    return f"{ratio - 1:+.1%}" if abs(ratio - 1) < 0.1 else f"{ratio - 1:+.0%}"


def joined(*parts: str, by: str = ", ") -> str:
    """Those that are not empty."""
    return by.join(filter(None, parts))


def listed(words: Sequence[str]) -> str:
    """Such as "a, b and c"."""
    return joined(", ".join(words[:-1]), *words[-1:], by=" and ")
