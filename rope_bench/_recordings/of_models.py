"""`inspect_model`: each recording of a live model against what its config states of that layer."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import torch

from rope_bench._live.record import record_model
from rope_bench._live.recording import Recording
from rope_bench._recordings import rows
from rope_bench._recordings.dump import Dump, Reader
from rope_bench._recordings.fitting import by_factors, fit, plain_layer
from rope_bench._recordings.judging import judged
from rope_bench._recordings.rows import Inspection, Row
from rope_bench._stages.explanation import Explanation
from rope_bench._stages.rotation.probes.spans import Span
from rope_reference._documents import Config

_ROTATES = Explanation("span", "rotates", "it rotates, although by its config this layer does not")
_LATE_NORM = Explanation(
    "norm", "norm-after", "the norm comes after the rotation, but by its config before it"
)


def inspect_live(model: torch.nn.Module, config: Config | None, name: str = "") -> Inspection:
    recorded = record_model(model, config)
    found: dict[Hashable, Row] = {}
    table = []
    for each in recorded.recordings:
        # Most layers are recorded alike, to the bit.
        tensors = (t.double().numpy().tobytes() for t in (each.before, each.after, each.positions))
        key = (
            each.operand,
            each.use,
            repr(each.stated),
            each.shows_magnitude,
            each.has_misplaced_norm,
            *tensors,
        )
        if key not in found:
            found[key] = _row(each)
        place = {"layer": each.layer, "module": each.module, "operand": each.operand, "use": each.use}
        table.append(
            found[key] | place | {"grid": "model", "case": f"{each.module} {each.operand} {each.use}"}
        )
    device = next(str(parameter.device) for parameter in model.parameters() if not parameter.is_meta)
    return Inspection(name or type(model).__name__, table, "its config", device, list(recorded.gaps))


def _row(recording: Recording) -> Row:
    before, after, positions = recording.before, recording.after, recording.positions
    dump = Dump(
        Reader.of(before),
        Reader.of(after),
        positions if positions.ndim == 3 else positions[None],
        recording.seq_len,
        recording.operand,
        recording.before_error,
        is_decoding=recording.use in ("decoding", "left-padded"),
    )
    layer = recording.stated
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
        row |= rows.as_fitted(fit(found.excerpt)) | rows.failed(known or found.mistake())
    elif recording.stated:
        row |= rows.as_stated(found)
        if recording.use == "end":
            row |= rows.remarked(found.slow_pairs())
    if not recording.stated:
        row["expected_frequencies"] = []
    return row if recording.shows_magnitude else row | {"magnitude": None}
