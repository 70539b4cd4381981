"""Finds a model's files, and the reader for each."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from rope_reference._documents import config_mapping, parsed, small_file
from rope_reference._families import listed_name
from rope_reference._formats.diffusers import never_rotates, read_diffusers
from rope_reference._formats.gguf import read_gguf
from rope_reference._formats.gguf_file import first_shard, gguf_settings
from rope_reference._formats.params import is_params, read_params
from rope_reference._formats.reading import Reading, combined
from rope_reference._formats.transformers import read_transformers
from rope_reference._formats.unused import read_whole
from rope_reference._spellings import NoRope

# From a name inside a model's folder or repository to the file, if there is one.
Fetch: TypeAlias = Callable[[str], Path | None]

# The classes in a pipeline that are no network, and the usual encoders that do not rotate.
_PLAIN_COMPONENT = re.compile(
    r"Scheduler|Tokenizer|Processor|Extractor|Guid|SafetyChecker|^(U?M?T5(?!Gemma)|CLIP|Siglip|Bert)"
)
_DENOISERS = ("transformer", "unet")


def read_path(path: Path) -> Reading:
    """Raises ValueError for a model that cannot be read, and OSError for a file that cannot."""
    if path.is_dir():
        return _rotating(_read_folder(path))
    with path.open("rb") as file:
        is_gguf = file.read(4) == b"GGUF"
    if is_gguf or path.suffix.lower() == ".gguf":
        return _rotating(read_whole(read_gguf, gguf_settings(path)))
    config = load_json(path)
    if isinstance(config, Mapping) and str(config.get("_class_name")).endswith("Pipeline"):
        return _rotating(_read_pipeline(config, _files_in(path.parent)))
    return read_config(config)


def read_config(config: Any) -> Reading:
    config = config_mapping(config)
    if "_class_name" in config and not listed_name(str(config.get("model_type"))):
        return read_whole(read_diffusers, config)
    return _rotating(read_whole(read_params if is_params(config) else read_transformers, config))


def read_repository(fetch: Fetch) -> Reading | None:
    """None if it has none of the JSON files that describe a model."""
    config = load_json(path) if (path := fetch("config.json")) else None
    # Some pipelines and Mistral models keep a config.json that describes nothing.
    if not (isinstance(config, Mapping) and config.get("model_type")):
        if index := fetch("model_index.json"):
            return _rotating(_read_pipeline(load_json(index), fetch))
        if params := fetch("params.json"):
            return read_config(load_json(params))
    return read_config(config) if path else None


def _files_in(folder: Path) -> Fetch:
    return lambda name: folder / name if (folder / name).exists() else None


def load_json(path: Path) -> Any:
    try:
        return parsed(json.loads, small_file(path))
    except (json.JSONDecodeError, UnicodeError) as error:
        raise ValueError(f"{path.name} is not valid JSON ({error})") from None
    except ValueError as error:
        raise ValueError(f"{path.name} cannot be read: {error}") from None


def _rotating(reading: Reading) -> Reading:
    if reading.layers:
        return reading
    if reading.unread:
        raise ValueError(f"no RoPE could be read. {' '.join(reading.unread)}")
    raise NoRope("no part of it has a rotary position embedding")


def _read_folder(folder: Path) -> Reading:
    ggufs = sorted({first_shard(path) for path in folder.iterdir() if path.suffix.lower() == ".gguf"})
    if reading := read_repository(_files_in(folder)):
        others = [path.name for path in ggufs]
        if reading.kind != "params.json" and (folder / "params.json").exists():
            others.append("params.json")
        # The same model's weights are ordered for another pairing in another format.
        notes = (f"{name} was not read, and may pair channels differently: give its path." for name in others)
        return replace(reading, notes=(*reading.notes, *notes))
    if not ggufs:
        raise ValueError("the folder has no config.json, model_index.json, params.json or .gguf file")
    return _read_ggufs(ggufs)


def _read_ggufs(paths: list[Path]) -> Reading:
    """Quantisations of one model count once. Files give their names only to parts that would clash."""
    readings: dict[str, Reading] = {}
    for path in paths:
        try:
            reading = read_whole(read_gguf, gguf_settings(path))
        except NoRope:
            continue
        except ValueError as error:
            raise ValueError(f"{path.name}: {error}") from None
        if reading not in readings.values():
            readings[path.stem] = reading
    whole = combined(", ".join(dict.fromkeys(one.kind for one in readings.values())), readings)
    plain = {name: layer for one in readings.values() for name, layer in one.layers.items()}
    return replace(whole, layers=plain) if len(plain) == len(whole.layers) else whole


def _read_pipeline(index: Any, fetch: Fetch) -> Reading:
    if not isinstance(index, Mapping):
        raise ValueError(f"model_index.json must be a mapping, not {type(index).__name__}")
    parts, unread = {}, []
    for name, entry in index.items():
        if not (name.isidentifier() and isinstance(entry, list) and len(entry) > 1 and entry[1]):
            continue
        if never_rotates(kind := str(entry[1])) or _PLAIN_COMPONENT.search(kind):
            continue
        try:
            if not (path := fetch(f"{name}/config.json")):
                raise ValueError("its config.json is missing")
            parts[name] = read_config(load_json(path))
        except NoRope:
            continue
        except ValueError as error:
            if any(word in name for word in _DENOISERS):
                raise ValueError(f"{name}: {error}") from None
            unread.append(f"{name} was not read: {str(error).removesuffix('.')}.")
    return combined(str(index.get("_class_name", "pipeline")), parts, unread)
