"""A model, from a config, a file, a folder or Hugging Face."""

import os.path
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TypeAlias

from rope_bench._errors import UsageError
from rope_bench._paths import typed_path
from rope_reference._documents import Config
from rope_reference._formats.files import read_config, read_path, read_repository
from rope_reference._formats.reading import Reading

ModelSource: TypeAlias = str | os.PathLike[str] | Config
_NAMED_BY_FOLDER = ("config.json", "params.json", "model_index.json")


def understood(name: str, config: Config) -> Reading:
    with _refusing(name):
        return read_config(config)


def fetch_model(source: ModelSource) -> tuple[str, Reading]:
    """A short name, and what was read."""
    if not isinstance(source, str | os.PathLike):
        return "model", understood("model", source)
    path = typed_path(source := str(source))
    with _refusing(source):
        if is_local(source):
            folder = path if path.is_dir() else path.parent if path.name in _NAMED_BY_FOLDER else None
            return Path(os.path.realpath(folder)).name if folder else path.stem, read_path(path)
        if reading := read_repository(partial(_download, source)):
            return source, reading
        raise ValueError(f"the repository has no {', '.join(_NAMED_BY_FOLDER)}; for GGUF, give a local file")


def is_local(source: str) -> bool:
    path = typed_path(source)
    return path.exists() or path.suffix.lower() in (".json", ".gguf") or source.startswith((".", "/", "~"))


def config_file(source: str) -> Path:
    """A config.json, given as itself, its folder or its repository."""
    if is_local(source):
        path = typed_path(source)
        return path / "config.json" if path.is_dir() else path
    with _refusing(source):
        if found := _download(source, "config.json"):
            return found
        raise ValueError("the repository has no config.json")


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except _HubError as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        raise UsageError(f"{error.filename or name}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(f"model {name}: {error}") from None


class _HubError(Exception):
    """No ValueError, which a reader would take for a fault of one component."""


def _download(repository: str, name: str) -> Path | None:
    from huggingface_hub import _CACHED_NO_EXIST, errors, hf_hub_download, try_to_load_from_cache

    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:
        reason = " ".join(str(error).split())
        if isinstance(error, errors.GatedRepoError):
            raise _HubError(
                f"{repository} is gated: get access at https://huggingface.co/{repository}, then set "
                f"HF_TOKEN or run `hf auth login`. Hugging Face says: {reason}"
            ) from None
        if isinstance(error, errors.LocalEntryNotFoundError):
            # The server could not be asked, but the cache may hold its earlier answer.
            if try_to_load_from_cache(repository, name) is _CACHED_NO_EXIST:
                return None
        elif isinstance(error, errors.EntryNotFoundError):
            return None
        raise _HubError(
            f"{repository} is no file or folder, and Hugging Face gave no {name} for it: {reason}"
        ) from None
