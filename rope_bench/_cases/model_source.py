"""A model's config.json, from a file, a folder or Hugging Face."""

import json
import os.path
from pathlib import Path
from typing import Any

from rope_bench._errors import UsageError
from rope_bench._paths import typed_path


def fetch_config(source: str) -> tuple[str, Any]:
    """A short name and the config, from a config.json, a model's folder or a Hugging Face id."""
    name, path = source, typed_path(source)
    try:
        if path.exists() or path.suffix == ".json" or source.startswith((".", "/", "~")):
            path = path / "config.json" if path.is_dir() else path
            name = Path(os.path.realpath(path.parent)).name if path.name == "config.json" else path.stem
        else:
            path = _download(source)
        content = path.read_bytes()
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    try:
        return name, json.loads(content)
    except ValueError as error:
        raise UsageError(f"{path}: not valid JSON ({error})") from None


def _download(repository: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, "config.json"))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"{repository} is no file or folder, and Hugging Face gave no config for it: {reason}"
        ) from None
