"""TOML files, as suites and known failures are written."""

import tomllib
from pathlib import Path
from typing import Any

from rope_bench._errors import UsageError


def read_toml(path: Path) -> dict[str, Any]:
    """Raises UsageError with the cause; the caller adds the file's name."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(error.strerror) from None
    except UnicodeDecodeError:
        raise UsageError("not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"not valid TOML: {error}") from None


def listed(value: Any) -> list[Any]:
    """A single value may stand for a list."""
    return value if isinstance(value, list) else [value]
