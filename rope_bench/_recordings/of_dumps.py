"""`inspect`: two tensors against a model's RoPE, or else against the RoPE that fits them best."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from rope_bench._cases.model_source import ModelSource, fetch_model
from rope_bench._errors import UsageError
from rope_bench._recordings import rows
from rope_bench._recordings.between import no_rotation
from rope_bench._recordings.dump import Dump, Reader
from rope_bench._recordings.files import Raw, Stored, activations, stored
from rope_bench._recordings.fitting import Fit, fit
from rope_bench._recordings.judging import LOOSEST, Judgement, judged, passes
from rope_bench._recordings.rows import Inspection, Row
from rope_bench._recordings.shapes import ORDERS, Heads, arranged, position_grid
from rope_bench._stages.explanation import Explanation, numbered
from rope_bench._stages.judge import judge
from rope_bench._stages.rotation.probes.spans import Span, changed_channels, spans_of
from rope_bench._stages.stage import dtype_name
from rope_reference._formats.reading import Reading
from rope_reference._layer import Layer

_GIVE_POSITIONS = "If the tokens do not count from 0, give --positions."
_USUAL_HEADS = (128, 64, 256, 96, 80, 192, 32, 16)


@dataclass(frozen=True)
class _Given:
    before: Stored
    after: Stored
    positions: torch.Tensor | None
    order: str

    def dump(self, heads: Heads) -> Dump:
        before, after = map(Reader, arranged(self.before, self.after, self.order, heads))
        first = torch.tensor(0) if self.positions is None else self.positions
        positions = position_grid(first, *before.shape[:2])
        return Dump(before, after, positions, int(positions.max()) + 1)

    def other_order(self, heads: Heads, is_right: Callable[[Dump], bool]) -> Explanation | None:
        """A wrong --order looks just like a port that takes its heads for its tokens."""
        for order in ("bshd", "bhsd", "sbhd"):
            with suppress(UsageError):
                other = replace(self, order=order).dump(heads)
                if order != self.order and other.positions.any() and is_right(other.sample):
                    break
        else:
            return None
        own, count = self.dump(heads).before.shape[2], other.before.shape[2]
        if count in heads.counts and own not in heads.counts:
            raise UsageError(
                f"as {self.order}, the tensors do not have the model's {count} heads; give --order {order}"
            )
        sentence = (
            f"it is right only if its axes are {order}, not {self.order}. If they are, give --order {order}"
        )
        return Explanation(
            "layout", "other-order", f"{sentence}; if not, positions count along the wrong axis"
        )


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
        given = _Given(
            activations(before, "before", raw, cleanup),
            activations(after, "after", raw, cleanup),
            None if positions is None else stored(positions, "positions", Raw(), cleanup).open(),
            order,
        )
        row = _against(given, reading, part, head_dim) if reading else _alone(given, Heads(head_dim))
    row |= {"case": f"{given.before.name} → {given.after.name}", "grid": "dump"}
    unread = [f"{name}: {sentence}" for sentence in reading.unread] if reading else []
    return Inspection(given.after.name, [row], name, unread=unread)


def _against(given: _Given, model: Reading, part: str | None, head_dim: int | None) -> Row:
    choices = list(_parts(given, model, part, head_dim))
    if len(choices) > 1:
        choices.sort(
            key=lambda each: judge(each[2].sample.operation(each[1]), each[2].sample.evidence(LOOSEST)).wrong
        )
    name, layer, dump = choices[0]
    found = judged(dump, layer)
    row, remarks = rows.judged_row(found) | {"part": name}, [*model.notes]
    if others := [other for other, own, _ in choices[1:] if own != layer]:
        remarks.append(
            f"It is closest to {name}. If it comes from {' or '.join(others)}, say so with --part."
        )
    if not found.errors.worst:
        if why := found.why_unsettled():
            return row | rows.unsettled(why)
        return row | rows.as_stated(found) | rows.remarked([*found.unjudged(), *remarks])
    heads = Heads(layer.head_dim, (layer.heads, layer.k_heads))
    mistake = given.other_order(heads, lambda other: passes(other, layer)) or _mistake(found)
    if mistake.cause == "pairing" and model.guess:
        return row | rows.unsettled(
            f"{model.guess} The dump pairs otherwise: state rope_interleave in its config"
        )
    if given.positions is None and mistake.cause in ("position", "unknown"):
        remarks.insert(0, _GIVE_POSITIONS)
    return row | rows.as_fitted(fit(found.excerpt)) | rows.failed(mistake) | rows.remarked(remarks)


def _parts(
    given: _Given, model: Reading, part: str | None, head_dim: int | None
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
        is_span = whole.rotary_dim != whole.head_dim and (
            head_dim == whole.rotary_dim or last in (whole.rotary_dim, whole.rotary_dim * whole.heads)
        )
        is_whole = last in (whole.head_dim, *(whole.head_dim * count for count in counts)) and not head_dim
        layer = (
            replace(whole, head_dim=whole.rotary_dim, rotary_start=0) if is_span and not is_whole else whole
        )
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
    span = Span(layer.rotary_start, layer.rotary_dim, layer.pairing, layer.output_pairing)
    values, dtype = excerpt.values, dtype_name(excerpt.dtype)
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


def _alone(given: _Given, heads: Heads) -> Row:
    dump, has_positions = given.dump(heads), given.positions is not None
    row, shape = _fitted_row(dump, has_positions), given.before.open().shape
    if not (heads.size or row.get("config") or len(shape) == 4):
        # Flattened heads show their size, as each has the same frequencies.
        sizes = [
            size for size in _USUAL_HEADS if shape[-1] % size == 0 and (size < shape[-1] or shape[0] == 1)
        ]
        for size in sizes:
            with suppress(UsageError):
                if _fits((other := given.dump(Heads(size, [shape[-1] // size]))).sample):
                    return _fitted_row(other, has_positions)
        if shape[-1] > 2 * max(_USUAL_HEADS):
            raise UsageError(f"the last axis, of {shape[-1]:,}, seems to hold several heads; give --head-dim")
    if row["status"] != "pass" and (mistake := given.other_order(heads, _fits)):
        return rows.unjudged_row(dump) | rows.failed(mistake)
    return row


def _fits(excerpt: Dump) -> bool:
    return bool((found := fit(excerpt)) and found.holds and found.keys)


def _fitted_row(dump: Dump, has_positions: bool) -> Row:
    row, (before, after) = rows.unjudged_row(dump), dump.sample.values
    if not changed_channels(before, after, dtype_name(dump.dtype)) and after.isfinite().all():
        if dump.positions.any() and before.any():
            return row | rows.failed(
                Explanation("unwritten", "unrotated", "nothing rotates: the two tensors are equal")
            )
        return row | rows.unsettled("nothing turns, as at position 0 or in zeros; dump later tokens")
    if not (best := fit(dump.sample)):
        sentence = "under no pairing do the pairs keep their lengths, so it is not a rotation alone"
        return row | rows.failed(
            no_rotation(before, after, None) or Explanation("unknown", "no-fit", sentence)
        )
    if not best.holds and (why := _why_unfitted(dump, best, has_positions)):
        return (
            row | rows.unsettled(why) | rows.as_fitted(replace(best, keys={})) | {"measured_frequencies": []}
        )
    if has_positions:
        best = replace(best, shift=0, holds=best.holds and not best.shift)
    found = judged(best.applied_to(dump), best.layer)
    if found.errors.worst and best.holds and (again := fit(found.excerpt)) and again.holds:
        # The sample had missed the most telling tokens.
        best = replace(again, shift=best.shift, is_rough=True)
        found = judged(best.applied_to(dump), best.layer)
    row = rows.judged_row(found) | rows.as_fitted(best)
    if not best.keys:
        row["expected_frequencies"] = []
    if best.rounded_to:
        sentence = f"its frequencies are rounded to {best.rounded_to}, as by a cast of inv_freq"
        return row | rows.failed(Explanation("angle-precision", "rounded-frequencies", sentence))
    if found.errors.worst:
        return row | rows.failed(
            found.mistake().qualified("fitted", before="against the RoPE that fits best, ")
        )
    if why := found.why_unsettled():
        return row | rows.unsettled(why)
    return row | rows.remarked([*_remarks_on(best), *found.unjudged()])


def _why_unfitted(dump: Dump, best: Fit, has_positions: bool) -> str:
    """If that is for want of positions, and no fault."""
    angles = best.angles
    at_zero = angles[~angles.position.any(1)]
    if not has_positions and not at_zero.fit(np.zeros(angles.angle.shape[1])):
        return "its first token has turned, so it is not at position 0; give --positions"
    steps = (axis.unique().diff() for axis in dump.positions)
    if any(len(own) and own.min() > 3 for own in steps):
        return "its tokens lie too far apart to count their turns; dump neighbouring tokens, or give --model"
    return ""


def _remarks_on(best: Fit) -> Iterator[str]:
    if best.layer.conjugate:
        yield "Few models turn backwards: the two tensors may be swapped, or the sine's sign flipped."
    if best.shift:
        yield f"Its positions count from {best.shift:,}, not from 0."
    if best.keys and best.keys["rope_theta"] != float(f"{best.keys['rope_theta']:.3g}"):
        yield "A base that is not round may come from dynamic scaling, at this length."
    if best.open_axes:
        yield f"The axis of {numbered('pair', best.open_axes)} is open. A larger image would show more."
    if best.has_rivals:
        yield "Other values of the scaling fit as well. Later tokens would tell them apart."
    if not best.keys and len(np.unique(best.angles.position[best.angles.position != 0])) == 1:
        yield "One position shows each angle only within a turn. Dump several tokens, or give --model."
