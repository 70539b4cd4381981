"""`inspect` with no model: a dump against the RoPE that fits it best."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from rope_bench._errors import UsageError
from rope_bench._recordings import rows
from rope_bench._recordings.between import no_rotation
from rope_bench._recordings.dump import Dump
from rope_bench._recordings.fitting import Fit, fit
from rope_bench._recordings.given import Given
from rope_bench._recordings.judging import judged
from rope_bench._recordings.rows import Row
from rope_bench._recordings.shapes import Heads
from rope_bench._results.records import KEY
from rope_bench._stages.explanation import Explanation, numbered
from rope_bench._stages.rotation.probes.spans import changed_channels
from rope_bench._stages.stage import dtype_name

_USUAL_HEADS = (128, 64, 256, 96, 80, 192, 32, 16)
_BACKWARDS = Explanation(
    "direction",
    "backwards",
    "pairs turn backwards: the two tensors are swapped, or the sign of the sine is flipped. "
    "If the model is one of the few that turn this way, give --model",
)


def identified(given: Given, heads: Heads) -> Row:
    has_positions, shape = given.positions is not None, given.before.open().shape
    may_be_flat = not heads.size and len(shape) < 4 and len(shape) == given.after.open().ndim
    is_flat = may_be_flat and shape[-1] > 2 * max(_USUAL_HEADS)
    row = {} if is_flat else _fitted_row(given.dump(heads), has_positions)
    if may_be_flat and not row.get("config"):
        # Flattened heads show their size, as each has the same frequencies.
        for size in (size for size in _USUAL_HEADS if size < shape[-1] or shape[0] == 1):
            with suppress(UsageError):
                if _fits((other := given.dump(Heads(size, [shape[-1] // size]))).sample):
                    return _fitted_row(other, has_positions)
    if is_flat:
        raise UsageError(f"the last axis, of {shape[-1]:,}, seems to hold several heads; give --head-dim")
    is_identified = row["status"] == "pass" or row.get(KEY) == _BACKWARDS.key
    if not is_identified and (mistake := given.other_order(heads, _fits)):
        return rows.unjudged_row(given.dump(heads)) | rows.failed(mistake)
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
    if best.layer.conjugate:
        return row | rows.failed(_BACKWARDS)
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
