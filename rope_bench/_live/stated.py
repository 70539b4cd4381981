"""What a live model's config states of each of its layers."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from rope_bench._cases.model_source import config_file
from rope_bench._errors import UsageError
from rope_reference._documents import config_mapping
from rope_reference._families import families
from rope_reference._formats.files import load_json
from rope_reference._formats.params import is_params
from rope_reference._formats.reading import Reading
from rope_reference._formats.unused import read_whole
from rope_reference._layer import Layer
from rope_reference._layer_types import LAYER_PLANS
from rope_reference._model_config import read_layer, read_model
from rope_reference._nesting import other_parts, text_path
from rope_reference._spellings import text_model


@dataclass(frozen=True)
class Stated:
    config: Mapping[str, Any]  # the text model's alone
    guess: str  # says so, if the pairing is only the usual one
    unread: tuple[str, ...]
    has_temperature: bool  # q grows with its position, which sharpens the softmax and is no part of RoPE

    def layer(self, index: int) -> Layer | None:
        with _refusing():
            return read_layer(self.config, index)


def read_stated(given: Any, own: Any) -> Stated:
    """From the config that the caller gave, or else the model's own."""
    if given is None and own is None:
        raise UsageError("the model has no config: give one that states its RoPE")
    with _refusing():
        config = _loaded(own if given is None else given)
        if is_params(config):
            raise ValueError("it is a params.json, and a live model needs a config.json")
        model_type, _, _ = text_model(config)
        parts = {key.partition(".")[0] for key, _, _ in other_parts(text_path(config)[-1])}
        text = {key: value for key, value in text_path(config)[-1].items() if key not in parts}
        text["model_type"] = model_type
        # A config object has worked out what its file leaves to the class.
        built = text_path(config_mapping(own))[-1] if hasattr(own, "to_dict") else {}
        text |= {key: built[key] for key in LAYER_PLANS if built.get(key) and not text.get(key)}
        reading = read_whole(_read_text, text)
        if reading.unread and model_type not in families():
            raise ValueError(" ".join(reading.unread))
    return Stated(text, reading.guess, reading.unread, _has_temperature(text) or _has_temperature(built))


def _loaded(config: Any) -> Mapping[str, Any]:
    if isinstance(config, str | os.PathLike):
        config = load_json(config_file(os.fspath(config)))
    return config_mapping(config)


def _has_temperature(config: Mapping[str, Any]) -> bool:
    block = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return bool(block.get("llama_4_scaling_beta") or config.get("use_logn_attn"))


def _read_text(config: Mapping[str, Any]) -> Reading:
    model = read_model(config)
    layers = {name or "text": layer for name, layer in model.layers.items()}
    return Reading(model.model_type, layers, unread=model.unread, guess=model.guess)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"{error.filename}: {error.strerror}") from None
    except UsageError:
        raise
    except ValueError as error:
        raise UsageError(f"the model's config: {error}") from None
