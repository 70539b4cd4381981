"""`inspect`: two tensors against a model's RoPE."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from rope_bench._cases.model_source import ModelSource, fetch_model
from rope_bench._errors import UsageError
from rope_bench._recordings import rows
from rope_bench._recordings.between import no_rotation
from rope_bench._recordings.dump import Dump
from rope_bench._recordings.files import Raw, activations, stored
from rope_bench._recordings.fitting import fit
from rope_bench._recordings.given import Given
from rope_bench._recordings.identifying import identified
from rope_bench._recordings.judging import Judgement, judged, passes
from rope_bench._recordings.layers import as_written, distance, other_layers_rope, span_of
from rope_bench._recordings.rows import Inspection, Row
from rope_bench._recordings.shapes import ORDERS, Heads
from rope_bench._stages.explanation import Explanation
from rope_bench._stages.rotation.probes.spans import spans_of
from rope_bench._stages.stage import dtype_name
from rope_reference._formats.reading import Reading
from rope_reference._layer import Layer

_GIVE_POSITIONS = "If the tokens do not count from 0, give --positions."


def inspect_dump(
    before: Any,
    after: Any,
    *,
    positions: Any,
    model: ModelSource | None,
    order: str,
    part: str | None,
    head_dim: int | None,
    raw: Raw,
) -> Inspection:
    if order not in ORDERS:
        raise UsageError.unknown("order", order, ORDERS)
    if part and model is None:
        raise UsageError("--part names a part of --model, so give that too")
    if head_dim is not None and head_dim < 2:
        raise UsageError(f"--head-dim must be at least 2, not {head_dim}")
    reading = None if model is None else fetch_model(model)[1]
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else "the config" if reading else ""
    with ExitStack() as cleanup:
        given = Given(
            activations(before, "before", raw, cleanup),
            activations(after, "after", raw, cleanup),
            None if positions is None else stored(positions, "positions", Raw(), cleanup).open(),
            order,
        )
        row = _against(given, reading, part, head_dim) if reading else identified(given, Heads(head_dim))
        if row["status"] == "fail":
            given.refuse_misread_bytes(Heads(row["head_dim"], [row["heads"]]))
    row |= {"case": f"{given.before.name} → {given.after.name}", "grid": "dump"}
    unread = [f"{name}: {sentence}" for sentence in reading.unread] if reading else []
    return Inspection(given.after.name, [row], name, unread=unread)


def _against(given: Given, model: Reading, part: str | None, head_dim: int | None) -> Row:
    choices = list(_parts(given, model, part, head_dim))
    if len(choices) > 1:
        choices.sort(key=lambda each: distance(each[2], as_written(each[1], each[2])))
    name, stated, dump = choices[0]
    found = judged(dump, layer := as_written(stated, dump))
    row, remarks = rows.judged_row(found) | {"part": name}, [*model.notes]
    if layer != stated:
        remarks.append("It writes its pairs in place, where transformers reorders them. q and k must agree.")
    others = " or ".join(other for other, own, _ in choices[1:] if own != stated)
    if not found.errors.worst:
        if why := found.why_unsettled():
            return row | rows.unsettled(why)
        if others:
            row["reason"] = "the dump cannot tell which layer it came from"
            remarks.insert(0, f"If it came from {others}, it may be wrong: state its layer type with --part.")
        return row | rows.as_stated(found) | rows.remarked([*found.unjudged(), *remarks])
    heads = Heads(layer.head_dim, (layer.heads, layer.k_heads))
    mistake = given.other_order(heads, lambda other: passes(other, layer))
    mistake = mistake or other_layers_rope(found, model.layers) or _mistake(found)
    if mistake.cause == "pairing" and model.guess:
        return row | rows.unsettled(
            f"{model.guess} The dump pairs otherwise: state rope_interleave in its config"
        )
    if given.positions is None and _is_a_later_step(found, mistake):
        return row | rows.unsettled("its one token has turned, so it is not at position 0; give --positions")
    if others:
        remarks.append(f"It is closest to {name}. If it comes from {others}, say so with --part.")
    if given.positions is None and mistake.cause in ("position", "unknown"):
        remarks.insert(0, _GIVE_POSITIONS)
    return row | rows.as_fitted(fit(found.excerpt)) | rows.failed(mistake) | rows.remarked(remarks)


def _is_a_later_step(found: Judgement, mistake: Explanation) -> bool:
    """A decoding step is never at position 0, so the default says nothing of where it should be."""
    dump = found.excerpt
    is_turned = span_of(found.layer).holds(*dump.values, dtype_name(dump.dtype))
    return found.dump.before.shape[1] == 1 and is_turned and mistake.cause != "magnitude"


def _parts(
    given: Given, model: Reading, part: str | None, head_dim: int | None
) -> Iterator[tuple[str, Layer, Dump]]:
    """Those whose heads the tensors can hold. They may hold the rotated channels alone."""
    layers = model.layers | model.disputed
    if part:
        if not (named := [name for name in layers if part in (name, name.rpartition(".")[2])]):
            raise UsageError.unknown("part", part, layers)
        layers = {name: layers[name] for name in named}
    refusals, found = [], False
    for name, whole in layers.items():
        counts, last = (whole.heads, whole.k_heads), given.before.open().shape[-1]
        is_whole = last in (whole.head_dim, *(whole.head_dim * count for count in counts))
        is_span = not is_whole and last in (whole.rotary_dim, whole.rotary_dim * whole.heads)
        layer = whole
        if whole.rotary_dim != whole.head_dim and (head_dim == whole.rotary_dim if head_dim else is_span):
            layer = replace(whole, head_dim=whole.rotary_dim, rotary_start=0)
        try:
            if head_dim not in (None, layer.head_dim):
                raise UsageError(
                    f"--head-dim is {head_dim}, but the model's heads have {whole.head_dim} channels"
                )
            # In latent attention, all heads share the rotated part of k.
            dump = given.dump(Heads(layer.head_dim, counts if layer is whole else (*counts, 1)))
            dump.operation(layer)
        except UsageError as error:
            refusals.append(error)
            continue
        found = True
        yield name, layer, dump
    if not found:
        raise refusals[0]


def _mistake(found: Judgement) -> Explanation:
    layer, excerpt = found.layer, found.excerpt
    span, values, dtype = span_of(layer), excerpt.values, dtype_name(excerpt.dtype)
    if not (span.holds(*values, dtype) or spans_of(*values, dtype)) and (other := no_rotation(*values, span)):
        return other
    if passes(excerpt.swapped(), layer):
        if found.operation.rotation.magnitude != 1 or layer.pairing != layer.output_pairing:
            return Explanation(
                "direction", "swapped", "the two tensors are swapped: give the one before RoPE first"
            )
        sentence = "pairs turn the wrong way: the sign of the sine is flipped, or the two tensors are swapped"
        return Explanation("direction", "sine-flipped", sentence)
    return found.mistake()
