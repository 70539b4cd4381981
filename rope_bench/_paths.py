"""Paths as people type them."""

import os.path
from pathlib import Path


def typed_path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib's raises on a name such as ~old.toml)


def is_file(path: str | Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (pathlib's raises on a name that is too long)
