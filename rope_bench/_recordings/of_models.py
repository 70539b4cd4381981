"""`inspect_model`: each recording of a live model against what its config states of that layer."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

import numpy as np
import torch

from rope_bench._live.record import record_model
from rope_bench._live.recording import Recording
from rope_bench._recordings import rows
from rope_bench._recordings.dump import Dump, Reader
from rope_bench._recordings.fitting import by_factors, fit, plain_layer
from rope_bench._recordings.judging import judged
from rope_bench._recordings.layers import in_the_order_of, other_layers_rope
from rope_bench._recordings.rows import Inspection, Row
from rope_bench._results.records import KEY
from rope_bench._stages.explanation import Explanation
from rope_bench._stages.rotation.probes.spans import Span
from rope_reference._documents import Config
from rope_reference._layer import Layer

_ROTATES = Explanation("span", "rotates", "it rotates, although by its config this layer does not")
_LATE_NORM = Explanation(
    "norm", "norm-after", "the norm comes after the rotation, but by its config before it"
)
_EXCHANGED = Explanation("layout", "exchanged", "attention gets one of q and k in the other's place")


def inspect_live(model: torch.nn.Module, config: Config | None, name: str = "") -> Inspection:
    recorded = record_model(model, config)
    # The recorded q and k are round numbers, so their values do not show what the model computes in.
    is_float32 = all(parameter.dtype == torch.float32 for parameter in model.parameters())
    is_float32 = is_float32 and not any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
    prefill = [each for each in recorded.recordings if each.use == "prefill"]
    written: dict[str, Layer] = {}
    layers: dict[str, Layer] = {}
    for each in prefill:
        if each.stated and each.operand == "q":
            q_and_k = (_dump(own, is_float32) for own in prefill if own.module == each.module)
            written[each.module] = in_the_order_of(each.stated, q_and_k)
            if written[each.module] not in layers.values():
                layers[f"layer {each.layer}"] = written[each.module]
    found: dict[Hashable, Row] = {}
    table = []
    for each in recorded.recordings:
        # Most layers are recorded alike, to the bit.
        tensors = (t.double().numpy().tobytes() for t in (each.before, each.after, each.positions))
        key = (
            each.operand,
            each.use,
            repr(stated := written.get(each.module, each.stated)),
            each.shows_magnitude,
            each.has_misplaced_norm,
            each.is_exchanged,
            *tensors,
        )
        if key not in found:
            found[key] = _row(replace(each, stated=stated), _dump(each, is_float32), layers)
        place = {"layer": each.layer, "module": each.module, "operand": each.operand, "use": each.use}
        table.append(
            found[key] | place | {"grid": "model", "case": f"{each.module} {each.operand} {each.use}"}
        )
    _blame_narrow_angles(table)
    device = next(str(parameter.device) for parameter in model.parameters() if not parameter.is_meta)
    return Inspection(name or type(model).__name__, table, "its config", device, list(recorded.gaps))


def _blame_narrow_angles(table: list[Row]) -> None:
    """At near positions they look like narrow arithmetic, and only the far ones tell the two apart."""
    far = {row["module"]: row for row in table if row.get("cause") == "angle-precision"}
    for row in table:
        if row.get("cause") == "arithmetic-precision" and row["module"] in far:
            row |= {column: far[row["module"]][column] for column in ("cause", "reason", KEY)}


def _dump(recording: Recording, is_float32: bool) -> Dump:
    after, positions = recording.after, recording.positions
    return Dump(
        Reader.of(recording.before),
        Reader.of(after),
        positions if positions.ndim == 3 else positions[None],
        recording.seq_len,
        recording.operand,
        recording.before_error,
        is_decoding=recording.use in ("decoding", "left-padded"),
        known_dtype=torch.float32 if is_float32 and after.dtype == torch.float32 else None,
    )


def _row(recording: Recording, dump: Dump, layers: Mapping[str, Layer]) -> Row:
    layer, before = recording.stated, recording.before
    if recording.is_exchanged:
        return rows.unjudged_row(dump) | rows.failed(_EXCHANGED)
    if layer is None or not layer.sections:
        # In a model of several axes, a layer without sections follows the first.
        dump = replace(dump, positions=dump.positions[:1])
    if layer is None:
        pairs = before.shape[-1] // 2
        still = by_factors(np.zeros(pairs), 1.0)
        layer = plain_layer(before.shape[-1], Span(0, 2 * pairs, "half", "half"), rope_parameters=still)
    found = judged(dump, layer)
    row = rows.judged_row(found)
    if found.errors.worst:
        known = _ROTATES if not recording.stated else _LATE_NORM if recording.has_misplaced_norm else None
        mistake = known or found.mistake()
        if mistake.cause == "frequency":  # at near positions, a cast may fit another layer as well
            mistake = other_layers_rope(found, layers) or mistake
        row |= rows.as_fitted(fit(found.excerpt)) | rows.failed(mistake)
    elif recording.stated:
        row |= rows.as_stated(found)
        if recording.use == "end":
            row |= rows.remarked(found.slow_pairs())
    if not recording.stated:
        row["expected_frequencies"] = []
    return row if recording.shows_magnitude else row | {"magnitude": None}
