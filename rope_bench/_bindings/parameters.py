"""The parameters that a function may name, one row each. docs/backends.md describes them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from rope_bench._bindings.declaration import Declaration
from rope_bench._bindings.job import Job, rig_of
from rope_bench._bindings.orders import TOKEN_MAJOR, ordered
from rope_bench._cases.case import AXES, INDEXED_TABLES, RAGGED, Case
from rope_bench._cases.positions import sequence_lengths
from rope_bench._cases.scaling import rope_config, section_sizes
from rope_bench._operands.layouts import Placement
from rope_bench._operands.operand import Operand, constant
from rope_bench._stages.operation import Operation
from rope_bench._stages.rotation.factors import widen
from rope_bench._stages.rotation.oracle import Rotation
from rope_bench._stages.specs import OPTIONAL

Taken = dict[str, Sequence[object] | None]  # for each axis, the values that a function takes. None: all


class Call(NamedTuple):
    job: Job
    declared: Declaration
    names: set[str]

    def derived(
        self, name: str, source: str, make: Callable[[Rotation], torch.Tensor], stride: int = 1
    ) -> torch.Tensor:
        """A guarded tensor that changes when the operand `source` does."""

        def operand(operation: Operation) -> Operand:
            made, follows = make(operation.rotation), operation.operands[source].follows
            dense = constant(source, made.dtype, tuple(made.shape), lambda: made, None, follows)
            if stride > 1:
                # Zeros between them, so that a kernel that reads those stays inside its table.
                dense = replace(dense, placement=Placement(tuple(made.shape), (stride,)), among_zeros=True)
            return replace(dense, label=name)

        return rig_of(self.job).derived({f"as {name}": operand})[f"as {name}"]


class Parameter(NamedTuple):
    value: Callable[[Call], Any] | None  # None for q, k and their outputs, which the caller arranges
    elsewhere: str = ""  # other projects' names for it
    kind: str = ""  # "table" of factors, "place" of tokens, or neither
    together: str = ""  # of the parameters with this word, those with defaults are all passed or all left out
    # Given it beside one of these, a kernel may add them, prefer one or refuse, and each would be its right.
    rivals: str = ""
    takes: Callable[[set[str], Declaration], Taken] = (
        lambda names, declared: {}
    )  # what it lets a function take
    lacks: Callable[[set[str], Declaration], str] = lambda names, declared: ""  # what it needs beside it
    declines: Callable[[set[str], Case], str] = lambda names, case: ""  # why it cannot express a case


def _table(call: Call, name: str) -> torch.Tensor:
    case, order = call.job.case, call.declared.order
    if call.declared.tables == "full" and case.source == "batch-table":
        table = call.derived(name, name, lambda r: widen(r.table(name), r.table(name), case.output_pairing))
    else:
        table = getattr(call.job, name)
    if call.declared.tables != "broadcast":
        return table.flatten(0, 1) if call.declared.tables == "full" and order in TOKEN_MAJOR else table
    if case.source in INDEXED_TABLES:
        table = table[None, : case.seq if case.source == "table" else 1]
    table = table if case.source == "head-table" else table[:, :, None]
    return ordered(table, "thd" if order == "flat" else order)


def _positions(call: Call) -> torch.Tensor:
    positions = call.job.positions
    if call.declared.order in TOKEN_MAJOR:
        positions = positions.view(len(positions), positions[0].numel())
    return positions if call.names & {"pair_axis", "sections"} else positions[0]


def _offsets(call: Call) -> torch.Tensor:
    case = call.job.case
    lengths = sequence_lengths(case)
    # An empty sequence has no token to take its offset from, and gets its neighbour's.
    first = (np.cumsum(lengths) - lengths).clip(max=max(lengths.sum() - 1, 0)).tolist()

    def make(rotation: Rotation) -> torch.Tensor:
        tokens = rotation.positions[0].flatten().to(getattr(torch, case.position_dtype))
        return tokens[first] if len(tokens) else tokens.new_zeros(len(first))

    return call.derived("offsets", "positions", make, 3 if case.arguments == "sliced-positions" else 1)


def _boundaries(call: Call) -> torch.Tensor:
    return call.job.constant(
        "cu_seqlens", torch.tensor([0, *np.cumsum(sequence_lengths(call.job.case))]).int()
    )


def _named(name: str) -> Callable[[Call], Any]:
    """The axis of that name, or else the job's attribute."""

    def value(call: Call) -> Any:
        if name in AXES:
            return getattr(call.job.case, name)
        found, operand = getattr(call.job, name), rig_of(call.job).operation.operands.get(name)
        return ordered(found, call.declared.order) if operand and operand.like_q else found

    return value


def _result_place(name: str) -> Callable[[Call], torch.Tensor]:
    return lambda call: ordered(getattr(call.job, name), call.declared.order)


def _any_out_layout(names: set[str], declared: Declaration) -> Taken:
    return {"out_layout": None}


def _by_positions(names: set[str], declared: Declaration) -> Taken:
    sections = None if names & {"pair_axis", "sections"} else ("none",)
    return {"positions": None, "sections": sections, "position_dtype": declared.position_dtypes}


def _by_offsets(names: set[str], declared: Declaration) -> Taken:
    return {
        "positions": ("offset", "sequence", "scattered", "upper"),
        "position_dtype": declared.position_dtypes,
    }


def _one_offset_a_sequence(names: set[str], case: Case) -> str:
    counts_on = case.positions in ("offset", "sequence", *RAGGED) or case.seq == 1
    return "" if counts_on else "takes one offset for each sequence, not a position for each token"


def _by_boundaries(names: set[str], declared: Declaration) -> Taken:
    shifted = ("offset", "ragged-offset") if "offsets" in names else ()
    return {"positions": ("sequence", "ragged", *shifted)}


def _token_major(names: set[str], declared: Declaration) -> str:
    return "" if declared.order in TOKEN_MAJOR else 'needs @rope_bench.kernel(order="thd")'


def _flat_and_forward(names: set[str], declared: Declaration) -> str:
    fits = declared.order == "flat" and not declared.backward
    return "" if fits else 'needs @rope_bench.kernel(order="flat"), and has no backward pass'


def _goes_with(other: str) -> Callable[[set[str], Declaration], str]:
    return lambda names, declared: "" if other in names else f"goes with {other}"


def _in_pairs(names: set[str], declared: Declaration) -> str:
    return (
        ""
        if declared.tables == "pairs"
        else f'has pairs: tables="{declared.tables}" is for cos and sin, or freqs'
    )


def _other_sections(names: set[str], case: Case) -> str:
    if "sections" in names and "alternating" not in names and case.sections.startswith("alternating"):
        return "does not take alternating"
    return "cannot be told ggml's order of axes" if case.sections.startswith("imrope") else ""


_BOTH = (False, True)
_OF_FACTORS = "cos cos_sin_cache freqs_cis inv_freq magnitude"
# A later row's `takes` overrides an earlier one's.
PARAMETERS = {
    "x": Parameter(None, "t input tensor hidden_states src"),
    "q": Parameter(None, "query xq query_states queries"),
    "k": Parameter(None, "key xk key_states keys"),
    "out": Parameter(None, "output dst y", takes=_any_out_layout, lacks=_goes_with("x")),
    "q_out": Parameter(_result_place("q_out"), together="outs", takes=_any_out_layout, lacks=_goes_with("q")),
    "k_out": Parameter(_result_place("k_out"), together="outs", lacks=_goes_with("q_out")),
    "q_input": Parameter(
        _named("q_input"),
        together="inputs",
        takes=lambda *_: {"backward": (True,)},
        lacks=_goes_with("k_input"),
    ),
    "k_input": Parameter(_named("k_input"), together="inputs", lacks=_goes_with("q_input")),
    "qkv": Parameter(
        None,
        "mixed_qkv",
        takes=lambda *_: {"layout": ("packed-qkv",), "packed_v": (True,)},
        lacks=_flat_and_forward,
        declines=lambda names, case: "" if case.k_heads else "qkv needs key heads",
    ),
    "cos": Parameter(
        lambda call: _table(call, "cos"),
        "cos_cache cos_cached cos_table freqs_cos",
        "table",
        "cos",
        _OF_FACTORS,
    ),
    "sin": Parameter(
        lambda call: _table(call, "sin"), "sin_cache sin_cached sin_table freqs_sin", together="cos"
    ),
    "cos_sin_cache": Parameter(
        lambda call: call.derived("cos_sin_cache", "cos", lambda rotation: torch.cat(rotation.tables, -1)),
        "cos_sin cache",
        "table",
        rivals=_OF_FACTORS,
        lacks=_in_pairs,
    ),
    "freqs_cis": Parameter(
        lambda call: call.derived("freqs_cis", "cos", lambda rotation: torch.complex(*rotation.tables)),
        kind="table",
        rivals=_OF_FACTORS,
        lacks=_in_pairs,
    ),
    "freqs": Parameter(
        lambda call: _table(call, "freqs"),
        kind="table",
        takes=lambda *_: {"table_of": ("angles",), "table_dtype": None},
        lacks=lambda names, _: "takes the place of the other tables" if len(names & TABLES) > 1 else "",
    ),
    "use_1_row_sin_cos": Parameter(lambda call: call.job.case.source == "one-row"),
    "inv_freq": Parameter(_named("inv_freq")),
    "base": Parameter(_named("base"), "theta rope_theta freq_base"),
    "magnitude": Parameter(_named("magnitude"), "mscale attn_factor attention_scaling"),
    "config": Parameter(lambda call: rope_config(call.job.case), declines=_other_sections),
    "positions": Parameter(
        _positions, "position_ids pos_ids pos position input_pos", "place", takes=_by_positions
    ),
    "offsets": Parameter(
        _offsets,
        "seqlen_offsets start_positions offset",
        "place",
        rivals="positions",
        takes=_by_offsets,
        declines=_one_offset_a_sequence,
    ),
    "cu_seqlens": Parameter(
        _boundaries, "indptr", "place", "ragged", "positions", _by_boundaries, _token_major
    ),
    "max_seqlen": Parameter(
        lambda call: int(sequence_lengths(call.job.case).max(initial=0)),
        together="ragged",
        lacks=_token_major,
    ),
    "pair_axis": Parameter(_named("pair_axis"), rivals="sections"),
    "sections": Parameter(
        lambda call: section_sizes(call.job.case.sections)[1] or (call.job.case.rotary_dim // 2,),
        "mrope_section",
        together="sections",
        lacks=_goes_with("positions"),
        declines=_other_sections,
    ),
    "alternating": Parameter(
        lambda call: call.job.case.sections.startswith("alternating"),
        "mrope_interleaved",
        together="sections",
    ),
    "interleaved": Parameter(
        lambda call: call.job.case.pairing == "adjacent",
        "interleave is_interleaved rotary_interleaved traditional is_gptj",
        takes=lambda _, d: {
            "pairing": None,
            "output_pairing": (d.output_pairing,) if d.output_pairing else None,
        },
    ),
    "conjugate": Parameter(_named("conjugate"), "conj", takes=lambda *_: {"conjugate": _BOTH}),
    "inplace": Parameter(_named("inplace")),
    "rotary_dim": Parameter(_named("rotary_dim"), "rot_dim n_dims n_rot dims"),
    "rotary_start": Parameter(_named("rotary_start")),
    "heads": Parameter(_named("heads"), "num_heads n_heads num_heads_q num_q_heads n_head"),
    "k_heads": Parameter(
        _named("k_heads"), "num_kv_heads n_kv_heads num_heads_k num_heads_v num_key_value_heads"
    ),
    "head_dim": Parameter(_named("head_dim"), "head_size"),
    **{
        name: Parameter(_named(name), kind="place" if name in spec.places else "", together=group[0])
        for spec in OPTIONAL
        for group in spec.parameters
        for name in group
    },
}
TABLES: set[str] = {name for name, row in PARAMETERS.items() if row.kind == "table"}
PLACES = {name for name, row in PARAMETERS.items() if row.kind == "place"}
