"""TOML files, as suites and known failures are written."""

import io
import tomllib
from pathlib import Path
from typing import Any

from rope_bench._errors import UsageError
from rope_reference._documents import parsed, small_file


def read_toml(path: Path) -> dict[str, Any]:
    """Raises UsageError with the cause; the caller adds the file's name."""
    try:
        text = io.TextIOWrapper(io.BytesIO(small_file(path)), encoding="utf-8-sig").read()
        return dict(parsed(tomllib.loads, text))
    except OSError as error:
        raise UsageError(error.strerror) from None
    except UnicodeDecodeError:
        raise UsageError("not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"not valid TOML: {error}") from None
    except ValueError as error:
        raise UsageError(str(error)) from None


def listed(value: Any) -> list[Any]:
    """A single value may stand for a list."""
    return value if isinstance(value, list) else [value]
