"""When to give up on a kernel that keeps crashing or hanging."""

from collections import Counter

_MOST_IN_A_ROW = {"crash": 32, "timeout": 4}
_MOST_SECONDS = 170.0
_FEWEST = 3  # however long the timeout, a hang or two cost only their own cases


class Losses:
    def __init__(self) -> None:
        self._count, self._seconds = 0, 0.0
        self._in_a_row: Counter[str] = Counter()

    def add(self, status: str, seconds: float) -> str:
        """Take a case's status and time, and return the reason to give up, if there is one now."""
        if status not in _MOST_IN_A_ROW:
            if status not in ("unsupported", "xfail"):
                self._in_a_row.clear()
            return ""
        self._count += 1
        self._in_a_row[status] += 1
        self._seconds += seconds
        too_slow = self._count >= _FEWEST and self._seconds > _MOST_SECONDS
        if too_slow or self._in_a_row[status] >= _MOST_IN_A_ROW[status]:
            return f"it keeps {'crashing' if status == 'crash' else 'hanging'}"
        return ""
