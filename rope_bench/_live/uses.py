"""The ways in which a model is run, and the positions that its tokens should have in each."""

import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rope_bench._errors import UsageError
from rope_bench._live.recording import Use
from rope_bench._live.tap import TRACED_TOKENS
from rope_reference._layer import Layer

_PROMPT, _STEPS, _PADDING = 7, 3, 2
_LONGEST_WITHOUT_POSITIONS = 2048
_CACHE_NAMES = ("cache", "past_key_values")


@dataclass(frozen=True)
class Run:
    use: Use
    call: Callable[[], object]
    positions: Tensor  # of every token: [batch, tokens] or [axes, batch, tokens]
    kept: Tensor  # the tokens that are recorded
    steps: int = 0  # how many of the last tokens are decoded one by one


class Caller:
    """Calls a model with those of transformers' arguments that it takes."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._parameters = _parameters(model)
        devices = (parameter.device for parameter in model.parameters() if not parameter.is_meta)
        self._device = next(devices, torch.device("cpu"))
        config = getattr(model, "config", None)
        self._token = 2 if getattr(config, "pad_token_id", None) == 1 else 1
        if getattr(config, "model_type", None) == "csm_depth_decoder_model":  # it says that it ignores them
            self._parameters.discard("position_ids")
        self.takes_positions = "position_ids" in self._parameters
        # A model of audio codes has a generate of its own, with other arguments.
        self.generates = hasattr(model, "generate") and not hasattr(config, "num_codebooks")
        self.takes_mask = "attention_mask" in self._parameters
        self.cache_name = next((name for name in _CACHE_NAMES if name in self._parameters), None)

    def unknown_ways_to_decode(self) -> list[str]:
        others = self._parameters - {"position_ids", "use_cache"}
        return sorted(name for name in others if re.search("cache|past|pos$|offset", name))

    def __call__(self, mask: Tensor, positions: Tensor | None = None, new: int = 0, **others: Any) -> Any:
        """`mask` covers the cached tokens too, and `new` counts the others if there are any."""
        optional = {
            "attention_mask": mask,
            "position_ids": positions,
            "use_cache": False,
            "logits_to_keep": 1,
        }
        arguments = {
            name: value.to(self._device) if isinstance(value, Tensor) else value
            for name, value in (optional | others).items()
            if name in self._parameters and value is not None
        }
        return self.model(self._ids(mask[:, -new:]), **arguments)

    def decode(self, mask: Tensor, positions: Tensor | None = None) -> None:
        """With no positions, the model has to work them out from its cache."""
        cache: dict[str, Any] = {}
        for stop in range(_PROMPT, _PROMPT + _STEPS + 1):
            new = 1 if cache else _PROMPT
            own = None if positions is None else positions[:, stop - new : stop]
            output = self(mask[:, :stop], own, new, use_cache=True, **cache)
            cache = {str(self.cache_name): _cache_in(output)}

    def generate(self, mask: Tensor) -> None:
        prompt, count = mask[:, :_PROMPT].to(self._device), _STEPS + 1
        greedy = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "use_cache": True}
        generate: Any = self.model.generate
        generate(
            self._ids(prompt), attention_mask=prompt, min_new_tokens=count, max_new_tokens=count, **greedy
        )

    def _ids(self, mask: Tensor) -> Tensor:
        return torch.full_like(mask, self._token, device=self._device)


def counted(rows: int, tokens: int) -> Tensor:
    return torch.arange(tokens).repeat(rows, 1)


def plan_runs(caller: Caller, layers: list[Layer], is_causal: bool) -> tuple[list[Run], list[str]]:
    """The runs in their order, and a sentence for each that this model cannot be made to do."""
    positions = counted(2, _PROMPT + 1)
    runs = [Run("prefill", partial(caller, torch.ones_like(positions)), positions, positions[0])]
    gaps = []
    decodes = is_causal and caller.cache_name is not None
    if decodes:
        positions = counted(1, _PROMPT + _STEPS)
        call = partial(caller.decode, torch.ones_like(positions))
        runs.append(Run("decoding", call, positions, positions[0], _STEPS))
    elif is_causal and (names := caller.unknown_ways_to_decode()):
        gaps.append(f"Decoding was not recorded: we do not know what to pass as {' and '.join(names)}.")
    lengths = _lengths(layers)
    longest = max(length for _, length in lengths)
    if caller.takes_positions:
        runs += _with_positions(caller, layers, decodes)
    elif longest > _LONGEST_WITHOUT_POSITIONS:
        lengths = [
            (use, length) for use, length in lengths if use == "end" or length <= _LONGEST_WITHOUT_POSITIONS
        ]
        lengths = [(use, min(length, _LONGEST_WITHOUT_POSITIONS)) for use, length in lengths]
        gaps.append(
            f"The model takes no position_ids, so it was run on {_LONGEST_WITHOUT_POSITIONS:,} tokens, "
            f"and not to position {longest - 1:,}."
        )
    return [*runs, *(_far(caller, use, length) for use, length in lengths)], gaps


def _with_positions(caller: Caller, layers: list[Layer], decodes: bool) -> Iterator[Run]:
    if caller.takes_mask:
        steps = _STEPS if decodes else 0
        positions = counted(2, _PROMPT + steps) - torch.tensor([[0], [_PADDING]])
        mask, positions = (positions >= 0).long(), positions.clamp(min=0)
        call = partial(caller.decode if decodes else caller, mask, positions)
        if decodes and caller.generates:
            call = partial(caller.generate, mask)
        yield Run("left-padded", call, positions, torch.arange(_PADDING, _PROMPT + steps), steps)
    if axes := max(len(layer.sections) for layer in layers):
        # No two axes agree, and all stay below any threshold.
        positions = torch.stack(
            [(counted(1, _PROMPT) * (axis + 1) + axis) % TRACED_TOKENS for axis in range(axes)]
        )
        yield Run(
            "axes",
            partial(caller, torch.ones_like(positions[0]), positions),
            positions,
            torch.arange(_PROMPT),
        )


def _lengths(layers: list[Layer]) -> list[tuple[Use, int]]:
    """They only grow until the way back, since a dynamic scaling may rightly keep its longest length."""
    thresholds, end = set(), 0
    for layer in layers:
        block, context = layer.rope_parameters, layer.max_position_embeddings
        threshold = int(block.get("original_max_position_embeddings", context))
        if block["rope_type"] == "dynamic":
            context = int(context * max(block["factor"], 2))
        if block["rope_type"] in ("dynamic", "longrope") and threshold <= TRACED_TOKENS:
            raise UsageError(
                f"the scaling starts at {threshold} tokens, and a recording needs more than {TRACED_TOKENS}"
            )
        if TRACED_TOKENS < threshold < context:
            thresholds.add(threshold)
        end = max(end, context)
    lengths: list[tuple[Use, int]] = [("end", end)]
    for threshold in thresholds:
        lengths += [("below-threshold", threshold), ("above-threshold", threshold + 1)]
    lengths.sort(key=lambda each: each[1])
    return [*lengths, ("way-back", min(thresholds) - 1)] if thresholds else lengths


def _far(caller: Caller, use: Use, length: int) -> Run:
    """Positions that double up to the last two. A narrow float would hold powers of two exactly."""
    ladder = {2**power - 1 for power in range(length.bit_length())}
    chosen = torch.tensor(sorted(ladder | {max(length - 2, 0), length - 1}))
    if caller.takes_positions:
        positions = chosen[None]
        return Run(
            use, partial(caller, torch.ones_like(positions), positions), positions, torch.arange(len(chosen))
        )
    positions = counted(1, length)
    return Run(use, partial(caller, torch.ones_like(positions)), positions, chosen)


def _parameters(model: nn.Module) -> set[str]:
    """A wrapper that passes keywords on also takes those of the model inside it."""
    own = inspect.signature(model.forward).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in own.values()):
        signatures = (
            inspect.signature(module.forward).parameters
            for module in model.modules()
            if any(module.children())
        )
        inner = next((names for names in signatures if {"input_ids", "position_ids"} <= names.keys()), ())
        return {*own, *inner}
    return set(own)


def _cache_in(output: Any) -> Any:
    if isinstance(output, tuple) and len(output) > 1:
        return output[1]
    for name in _CACHE_NAMES:
        cache = output.get(name) if isinstance(output, dict) else getattr(output, name, None)
        if cache is not None:
            return cache
    raise ValueError(f"the model returned no {' or '.join(_CACHE_NAMES)}")
