"""Runs a live model in each kind of use, and records q and k before and after their rotation."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from rope_bench._errors import UsageError
from rope_bench._live.recording import Operand, RecordedModel, Recording
from rope_bench._live.source import Source, find_source, keeps_pairs, rotated_span
from rope_bench._live.state import borrowed
from rope_bench._live.stated import Stated, read_stated
from rope_bench._live.tap import TRACED_TOKENS, Received, Tap
from rope_bench._live.uses import Caller, Run, counted, plan_runs
from rope_reference._layer import Layer
from rope_reference._pairs import other_pairing

_OPERANDS: tuple[Operand, ...] = ("q", "k")
# A module's name, and how many times it has already attended in the same forward pass.
_Place: TypeAlias = tuple[str, int]


@dataclass(frozen=True)
class _Attention:
    index: int
    stated: Layer | None
    sources: dict[Operand, Source]
    window: int | None  # if other keys, such as compressed ones, follow those of a sliding window
    has_misplaced_norm: bool


class _ModelRaised(Exception):
    pass


def record_model(model: nn.Module, config: Any = None) -> RecordedModel:
    """`config` is a config.json's path, folder, hub id, dict or object, and defaults to the model's own.

    Raises UsageError if the model cannot be recorded at all.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    own = getattr(model, "config", None)
    if getattr(own, "is_encoder_decoder", False):
        raise UsageError("an encoder-decoder needs more than token ids: give model.get_encoder()")
    if all(parameter.is_meta for parameter in model.parameters()):
        raise UsageError("the model has no weights to run with")
    stated = read_stated(config, own)
    with borrowed(model), warnings.catch_warnings(action="ignore"):
        caller, tap = Caller(model), Tap(model)
        try:
            attentions = _survey(caller, tap, stated)
        except _ModelRaised as error:
            raise UsageError(f"the model cannot be run on token ids: {error}") from error.__cause__
        layers = [attention.stated for attention in attentions.values() if attention.stated]
        if not layers:
            raise UsageError("by its config, none of the model's layers rotates")
        is_causal = any(getattr(model.get_submodule(name), "is_causal", True) for name, _ in attentions)
        runs, gaps = plan_runs(caller, layers, is_causal)
        recordings: list[Recording] = []
        for run in runs:
            try:
                recordings += _record(run, tap, attentions, stated)
            except _ModelRaised as error:
                gaps.append(f"The use {run.use!r} was not recorded: {error}.")
    return RecordedModel(tuple(recordings), (*stated.unread, *gaps))


def _survey(caller: Caller, tap: Tap, stated: Stated) -> dict[_Place, _Attention]:
    """One run finds the attention modules, and a second finds what each of them rotates."""
    positions = counted(1, TRACED_TOKENS)
    call = partial(caller, torch.ones_like(positions), positions)
    first: list[Received] = []
    with _model_running():
        tap.run(call, first.append)
    if not first:
        raise UsageError(
            "the model calls neither transformers' attention interface nor scaled_dot_product_attention"
        )
    layers = {}
    for order, received in enumerate(first):
        module = caller.model.get_submodule(received.module)
        index = _layer_index(module, received.module, order)
        layer = stated.layer(index)
        _refuse_other_shapes(received, layer)
        layers[received.module, received.earlier_calls] = index, layer
        widths = {received.q.shape[-1], received.q[0, 0].numel(), received.k[0, 0].numel()}
        # Where the config puts the norm first, a late one is a mistake, and has to show.
        tap.fix(module, widths, skip_late_norms=not (layer and layer.qk_norm))
    attentions = {}

    def receive(received: Received) -> None:
        place = received.module, received.earlier_calls
        index, layer = layers[place]
        sources = {operand: find_source(received, operand, layer) for operand in _OPERANDS}
        module = caller.model.get_submodule(received.module)
        has_misplaced_norm = bool(layer and layer.qk_norm) and not tap.late_norms.isdisjoint(module.modules())
        if layer:
            _refuse_doubt(received, layer, sources, stated.guess, has_misplaced_norm)
        window = getattr(module, "sliding_window", None) if received.k.shape[1] > TRACED_TOKENS else None
        attentions[place] = _Attention(index, layer, sources, window, has_misplaced_norm)

    with _model_running():
        tap.run(call, receive, trace=True)
    return attentions


def _layer_index(module: nn.Module, name: str, order: int) -> int:
    if isinstance(index := getattr(module, "layer_idx", None), int) and index >= 0:
        return index
    number = re.search(r"(?:^|\.)(\d+)(?:\.|$)", name)
    return int(number[1]) if number else order


def _refuse_other_shapes(received: Received, layer: Layer | None) -> None:
    for operand in _OPERANDS:
        batch, tokens, _, width = getattr(received, operand).shape
        if batch != 1 or tokens < TRACED_TOKENS or (operand == "q" and tokens > TRACED_TOKENS):
            raise UsageError(
                f"{received.module} attends with {batch} × {tokens} tokens of {operand} when the model "
                f"is given 1 × {TRACED_TOKENS}, so their positions are unknown"
            )
        if layer and width != layer.head_dim:
            raise UsageError(
                f"the config gives heads of {layer.head_dim} channels, but those of {operand} in "
                f"{received.module} have {width}"
            )


def _refuse_doubt(
    received: Received, layer: Layer, sources: dict[Operand, Source], guess: str, has_misplaced_norm: bool
) -> None:
    """Raises where a difference from the config would not show that the model is wrong."""
    for operand, source in sources.items():
        tokens = getattr(received, operand)
        if not source.heads.any():
            raise UsageError(f"{operand} in {received.module} is all zeros, and so shows no rotation")
        as_stated = keeps_pairs(tokens, layer, layer.output_pairing)
        otherwise = keeps_pairs(tokens, layer, other_pairing(layer.output_pairing))
        if guess and (source.is_reordered if as_stated else otherwise):
            raise UsageError(
                f"{guess} The model pairs otherwise: state rope_interleave in a copy of its config."
            )
        if not (source.was_seen or as_stated or otherwise or has_misplaced_norm):
            raise UsageError(
                f"{operand} in {received.module} differs between tokens by more than a rotation, "
                "and what it was before the rotation cannot be seen"
            )


def _record(run: Run, tap: Tap, attentions: dict[_Place, _Attention], stated: Stated) -> list[Recording]:
    calls_in_a_pass = Counter(name for name, _ in attentions)
    total = run.positions.shape[-1]
    pieces: dict[tuple[_Place, Operand], list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def keep(place: _Place, operand: Operand, tokens: Tensor, stop: int) -> None:
        """`tokens` are those just before `stop`."""
        start = stop - tokens.shape[1]
        kept = run.kept[(run.kept >= start) & (run.kept < stop)]
        pieces[place, operand].append((tokens[:, (kept - start).to(tokens.device)].cpu(), kept))

    def receive(received: Received) -> None:
        step, call = divmod(received.earlier_calls, calls_in_a_pass[received.module] or 1)
        place, stop = (received.module, call), total - run.steps + step
        shape = (run.positions.shape[-2], 1 if step else stop)
        if place not in attentions or step > run.steps or received.q.shape[:2] != shape:
            raise _ModelRaised(f"{received.module} attended with other tokens than it was given")
        for operand, source in attentions[place].sources.items():
            if getattr(received, operand).shape[2:] != source.heads.shape:
                raise _ModelRaised(f"{received.module} attended with other heads than in prefill")
        keep(place, "q", received.q, stop)
        if step == run.steps:
            # These include the cache's. A window drops the first, and a static cache has room at its end.
            count = min(attentions[place].window or stop, stop) if step else stop
            keep(place, "k", received.k[:, :count], stop)

    with _model_running():
        tap.run(run.call, receive)
    if len(pieces) < len(_OPERANDS) * len(attentions):
        raise _ModelRaised("some layers did not attend in every step")
    recordings = []
    for (place, operand), parts in pieces.items():
        (name, call), attention = place, attentions[place]
        after = torch.cat([tokens for tokens, _ in parts], dim=1)
        seq_len = int(run.positions.max()) + 1
        source = attention.sources[operand]
        has_temperature = operand == "q" and (stated.has_temperature or attention.stated is None)
        before = source.heads.expand(after.shape)
        if has_temperature:
            before = _scaled_to(after, before, attention.stated, seq_len)
        is_exact = source.is_exact and bool((before == source.heads).all())
        rounding = max(2 * torch.finfo(after.dtype).eps, 16 * torch.finfo(torch.float32).eps)
        recordings.append(
            Recording(
                layer=attention.index,
                module=f"{name}#{call + 1}" if call else name,
                operand=operand,
                use=run.use,
                before=before.to(after.dtype).contiguous(),
                after=after.contiguous(),
                positions=run.positions[..., torch.cat([kept for _, kept in parts])],
                seq_len=seq_len,
                stated=attention.stated,
                before_error=0.0 if is_exact else rounding * float(before.abs().max()),
                shows_magnitude=source.was_seen and not has_temperature,
                has_misplaced_norm=attention.has_misplaced_norm,
                is_exchanged=source.is_exchanged,
            )
        )
    return recordings


def _scaled_to(after: Tensor, before: Tensor, layer: Layer | None, seq_len: int) -> Tensor:
    """Each token of `before`, scaled so that the stated rotation gives it its length in `after`."""
    grown = before.clone()
    if layer:
        grown[..., rotated_span(layer)] *= layer.frequencies(seq_len)[1]
    actual, expected = (each.double().square().sum((2, 3), keepdim=True).sqrt() for each in (after, grown))
    scale = actual / expected
    # A temperature only sharpens. Anything else stays in the recording.
    return before * torch.where(scale.isfinite() & (scale > 1), scale, 1)


@contextmanager
def _model_running() -> Iterator[None]:
    try:
        yield
    except (UsageError, _ModelRaised):
        raise
    except Exception as error:
        raise _ModelRaised(f"it raised {type(error).__name__}: {' '.join(str(error).split())}") from error
