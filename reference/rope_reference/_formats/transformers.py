"""A transformers config.json: its text model and its vision tower."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rope_reference._arguments import even
from rope_reference._families import families
from rope_reference._formats.reading import Reading, table
from rope_reference._formats.towers import read_tower, tower_type
from rope_reference._model_config import read_model
from rope_reference._spellings import NoRope


def read_transformers(config: Mapping[str, Any]) -> Reading:
    kind = str(config.get("model_type") or "")
    if kind in table("towers")["rotating"] and kind not in families():
        return Reading(kind, read_tower(kind, config))
    tower = _tower(kind, config)
    try:
        text = _text(kind, config)
    except NoRope:
        if not tower.layers:
            raise
        return tower
    return replace(text, layers=text.layers | tower.layers, unread=tower.unread)


def _text(kind: str, config: Mapping[str, Any]) -> Reading:
    model = read_model(config)
    main = "vision" if kind in table("towers")["rotating"] else "text"
    guess = f"The pairing of the unknown model_type {model.model_type!r} is a guess." * model.guessed_pairing
    layers = {name or main: layer for name, layer in model.layers.items()}
    reading = Reading(model.model_type, layers, model.assumptions, guess=guess)
    if kind != "minimax" or config.get("rotary_dim") is None or main not in layers:
        return reading
    whole_head, width = layers[main], even("rotary_dim", config["rotary_dim"])
    if width == whole_head.rotary_dim:
        return reading
    note = (
        f"The libraries disagree: rotary_dim and llama.cpp rotate {width} channels, but transformers "
        f"ignores that key and rotates {whole_head.rotary_dim}."
    )
    return replace(
        reading,
        layers={main: replace(whole_head, rotary_dim=width)},
        notes=(*reading.notes, note),
        disputed={"in transformers": whole_head},
    )


def _tower(kind: str, config: Mapping[str, Any]) -> Reading:
    thinker = config.get("thinker_config")
    vision = (thinker if isinstance(thinker, Mapping) else config).get("vision_config")
    if not isinstance(vision, Mapping):
        return Reading(kind, {})
    if name := tower_type(kind, vision):
        try:
            return Reading(kind, read_tower(name, vision))
        except ValueError as error:
            raise ValueError(f"vision_config: {error}") from None
    unknown = f"its model_type {vision.get('model_type') or kind!r} is unknown"
    return Reading(kind, {}, unread=(f"vision_config was not read, and may rotate: {unknown}.",))
