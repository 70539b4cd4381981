"""What was found of a recording, as the columns of its row. docs/inspect.md describes them."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import torch

from rope_bench._cases.case import all_axes
from rope_bench._recordings.dump import Dump
from rope_bench._recordings.fitting import Fit
from rope_bench._recordings.judging import Judgement
from rope_bench._results.records import KEY, SYMPTOM, Symptom
from rope_bench._stages.explanation import Explanation
from rope_bench._stages.rotation.probes.formula import pairing_words
from rope_bench._stages.rotation.probes.ladders import Angles, Values
from rope_bench._stages.specs import ROTATION
from rope_bench._stages.stage import dtype_name
from rope_reference._layer import Layer

Row: TypeAlias = dict[str, Any]
_POINTS = 400  # of the error along the tokens
_UNMEASURED = {"pairing": "", "output_pairing": "", "rotary_dim": 0, "rotary_start": 0, "base": math.nan}


@dataclass(frozen=True)
class Inspection:
    name: str
    rows: list[Row]
    model: str = ""
    device: str = ""
    unread: list[str] = field(default_factory=list)  # why it is incomplete, however many rows pass


def unjudged_row(dump: Dump) -> Row:
    sizes = dict(zip(("batch", "seq", "heads", "head_dim"), dump.before.shape, strict=True))
    extent = {"min_position": int(dump.positions.min()), "max_position": int(dump.positions.max())}
    return sizes | extent | _UNMEASURED | {"dtype": dtype_name(dump.dtype), "positions": "recorded"}


def judged_row(judged: Judgement) -> Row:
    errors, omega = judged.errors, judged.operation.rotation.inv_freq
    row = all_axes(judged.operation.case) | unjudged_row(judged.dump) | _along_tokens(judged)
    row |= {name: getattr(errors, name) for name in ("max_abs_error", "max_ulp", "nmse", "bound_ratio")}
    row |= {"expected_frequencies": _short(omega)}
    if len(wrong := judged.wrong_tokens):
        batch, token = wrong[0].tolist()
        position = int(judged.dump.positions[:, batch, token].max())
        return row | {
            "wrong_tokens": len(wrong),
            "first_wrong_token": token,
            "first_wrong_position": position,
        }
    terms = ROTATION.ladders(judged.operation.case)
    contract = " ".join(f"{term}={getattr(judged.contract, term)}" for term in terms)
    return row | {"status": "pass", "contract": contract, "wrong_tokens": 0}


def failed(found: Explanation) -> Row:
    return {
        "status": "fail",
        "cause": found.cause,
        "reason": found.sentence,
        KEY: found.key,
        SYMPTOM: Symptom.VALUES,
    }


def unsettled(why: str) -> Row:
    """Nothing is known to have been measured."""
    return _UNMEASURED | {"status": "unsupported", "reason": why, "contract": "", "rope": "", "config": ""}


def remarked(sentences: Iterable[str]) -> Row:
    return {"remarks": "\n".join(sentences)}


def as_stated(judged: Judgement) -> Row:
    """For a pass, which has measured what the model states."""
    layer = judged.layer
    return _measured(layer, layer.rope_parameters, judged.dump.length, judged.angles)


def as_fitted(fit: Fit | None) -> Row:
    if fit is None:
        return {}
    row = _measured(fit.layer, fit.keys, None, fit.angles)
    if not (fit.holds and fit.keys) or fit.layer.conjugate:  # no key turns a RoPE backwards
        return row if fit.holds else row | {"rope": ""}
    layer = fit.layer
    config: dict[str, Any] = {"head_dim": layer.head_dim}
    if layer.rotary_start:
        config = {"qk_nope_head_dim": layer.rotary_start, "qk_rope_head_dim": layer.rotary_dim}
    elif layer.rotary_dim != layer.head_dim:
        config["partial_rotary_factor"] = layer.rotary_dim / layer.head_dim
    if layer.pairing == "adjacent" or layer.rotary_start:
        config["rope_interleave"] = layer.pairing == "adjacent"
    return row | {"config": json.dumps(config | {"rope_parameters": fit.keys})}


def _measured(layer: Layer, keys: dict[str, Any], length: int | None, angles: Angles) -> Row:
    omega, magnitude = layer.frequencies(length)
    rates, doubts = angles.rates(near=omega), angles.doubts()
    base, kind = keys.get("rope_theta", math.nan), keys.get("rope_type", "default")
    last = layer.rotary_start + layer.rotary_dim - 1
    facts = [
        f"As measured, it rotates channels {layer.rotary_start} to {last} of "
        f"{layer.head_dim}{' backwards' if layer.conjugate else ''}",
        pairing_words(layer.pairing, layer.output_pairing),
        f"has base {base:,.10g}" if keys else "has frequencies that no base and usual scaling give",
    ]
    scaled = "" if kind == "default" else f" with {kind} scaling"
    grown = "" if magnitude == 1 else f" Its magnitude is {magnitude:.6g}."
    return {
        **{axis: getattr(layer, axis) for axis in _UNMEASURED if axis != "base"},
        "conjugate": layer.conjugate,
        "base": float(base),
        "magnitude": magnitude,
        "rope": f"{facts[0]}, {facts[1]}, and {facts[2]}{scaled}.{grown}",
        "measured_frequencies": _short(np.where(doubts < np.abs(rates), np.abs(rates), np.nan)),
    }


def _along_tokens(judged: Judgement) -> Row:
    """The worst ratio in each run of tokens, by position."""
    positions = judged.dump.positions.amax(0).flatten()
    order = positions.argsort(stable=True)
    ratios = judged.ratios.flatten()[order]
    runs = torch.arange(len(order)).tensor_split(min(len(order), _POINTS))
    worst = torch.stack([run[ratios[run].argmax()] for run in runs])
    return {
        "token_positions": positions[order][worst].tolist(),
        "token_ratios": _short(ratios[worst].numpy()),
    }


def _short(values: Values) -> list[float]:
    return [float(f"{value:.6g}") for value in values]
