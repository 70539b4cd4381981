"""When to give up on a kernel that keeps crashing or hanging."""

_MOST_IN_A_ROW = {"crash": 32, "timeout": 4}
_MOST_SECONDS = 170.0
_FEWEST = 3  # however long the timeout, a hang or two cost only their own cases


class Losses:
    def __init__(self) -> None:
        self._count, self._in_a_row, self._seconds = 0, 0, 0.0

    def add(self, status: str, seconds: float) -> str:
        """Take a case's status and time, and return the reason to give up, if there is one now."""
        if status not in _MOST_IN_A_ROW:
            if status not in ("unsupported", "xfail"):
                self._in_a_row = 0
            return ""
        self._count, self._in_a_row, self._seconds = (
            self._count + 1,
            self._in_a_row + 1,
            self._seconds + seconds,
        )
        if self._in_a_row >= _MOST_IN_A_ROW[status] or (
            self._count >= _FEWEST and self._seconds > _MOST_SECONDS
        ):
            return f"it keeps {'crashing' if status == 'crash' else 'hanging'}"
        return ""
