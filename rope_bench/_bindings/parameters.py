"""The parameters that a function may name, one row each. docs/meanings.toml describes them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from rope_bench._bindings.configs import LAYER_TYPE, long_enough, spelled
from rope_bench._bindings.declaration import Declaration
from rope_bench._bindings.job import Job, rig_of
from rope_bench._bindings.orders import TOKEN_MAJOR, ordered
from rope_bench._cases.case import AXES, INDEXED_TABLES, RAGGED, Case
from rope_bench._cases.positions import sequence_lengths
from rope_bench._cases.resolve import vary
from rope_bench._cases.scaling import context_length, rope_config, section_sizes
from rope_bench._operands.layouts import Placement
from rope_bench._operands.operand import Operand, constant
from rope_bench._stages.operation import Operation
from rope_bench._stages.rotation.factors import widen
from rope_bench._stages.rotation.oracle import Rotation
from rope_bench._stages.specs import OPTIONAL

Taken = dict[str, Sequence[object] | None]  # for each axis, the values that a function takes. None: all
_LARGEST_TABLE = 2**27  # the entries of one that a subject builds: a million positions of 128 channels


class Call(NamedTuple):
    job: Job
    declared: Declaration
    names: set[str]
    spelling: str = "new"
    length: int = 0  # for a module: the longest context of all its calls in this case

    @property
    def config(self) -> dict[str, Any]:
        case = self.job.case
        if case.rotary_start and "rotary_start" not in self.names:
            case = (
                vary(case, head_dim=case.rotary_dim, rotary_start=0) or case
            )  # as in MLA, it sees only the span
        return spelled(long_enough(case, self.length) or case, self.spelling)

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
    opposite: str = ""  # other projects' names for its negation
    where: Literal["call", "constructor", "both"] = "call"
    # If it has a default: whether it is then always passed, or never. None: as `together` and `rivals` say.
    despite_default: Callable[[set[str]], bool] | None = None


def _table(call: Call, name: str) -> torch.Tensor:
    case, order = call.job.case, call.declared.order
    if call.declared.tables == "full" and case.source == "batch-table":
        table = call.derived(name, name, lambda r: widen(r.table(name), r.table(name), case.output_pairing))
    elif call.declared.tables == "full-2d":
        table = call.derived(name, name, lambda r: widen(r.table(name), r.table(name), case.output_pairing))
        return table[: case.seq] if case.source == "table" else table
    else:
        table = getattr(call.job, name)
    if call.declared.tables != "broadcast":
        return table.flatten(0, 1) if call.declared.tables == "full" and order in TOKEN_MAJOR else table
    if case.source in INDEXED_TABLES:
        table = table[None, : case.seq if case.source == "table" else 1]
    table = table if case.source == "head-table" else table[:, :, None]
    return ordered(table, "thd" if order == "flat" else order)


def _freqs_cis(call: Call) -> object:
    if call.declared.tables == "full-2d":
        return _table(call, "cos"), _table(call, "sin")  # as diffusers has it
    return call.derived("freqs_cis", "cos", lambda rotation: torch.complex(*rotation.tables))


def _positions(call: Call) -> torch.Tensor:
    positions = call.job.positions
    if call.declared.order in TOKEN_MAJOR:
        positions = positions.view(len(positions), positions[0].numel())
    with_axes = call.names & {"pair_axis", "sections"} or call.job.case.sections != "none"
    return positions if with_axes else positions[0]


def _offset(call: Call) -> int:
    positions = rig_of(call.job).operation.rotation.positions
    return int(positions[0, 0, 0]) if positions.numel() else 0


def _dim(call: Call) -> int:
    case, names = call.job.case, call.names
    if "heads" in names:
        return case.heads * case.head_dim
    rotating = call.declared.partial and not names & {"rotary_dim", "partial_rotary_factor"}
    return case.rotary_dim if rotating else case.head_dim


def length_for(case: Case) -> int:
    """The least that a module may be built for. Where positions repeat, the tokens outnumber them."""
    return max(context_length(case), case.seq, 1)


def _max_length(call: Call) -> int:
    if "config" in call.names and call.job.case.scaling != "none":
        return int(call.config["max_position_embeddings"])  # its scaling may depend on it
    return max(call.length, length_for(call.job.case))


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


def _by_one_offset(names: set[str], declared: Declaration) -> Taken:
    return {"positions": ("offset", "sequence", "shared", "scattered", "upper")}


def _one_offset_for_all(names: set[str], case: Case) -> str:
    one_row = case.batch == 1 or case.positions in ("sequence", "shared")
    counts_on = case.positions in ("offset", "sequence") or case.seq == 1
    return "" if one_row and counts_on else "takes one offset for all rows"


def _by_row(names: set[str], declared: Declaration) -> str:
    by_token = names & TABLES and declared.tables_by_token
    return f'counts rows of a table, and tables="{declared.tables}" has none' if by_token else ""


def _outside_a_table(names: set[str], case: Case) -> str:
    if case.positions == "negative":
        return "its positions count from 0"
    too_long = context_length(case) * case.rotary_dim > _LARGEST_TABLE
    return "a table for so many positions would be too large" if too_long else ""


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
        "cos_cache cos_cached cos_table freqs_cos cos_emb",
        "table",
        "cos",
        _OF_FACTORS,
    ),
    "sin": Parameter(
        lambda call: _table(call, "sin"), "sin_cache sin_cached sin_table freqs_sin sin_emb", together="cos"
    ),
    "cos_sin_cache": Parameter(
        lambda call: call.derived("cos_sin_cache", "cos", lambda rotation: torch.cat(rotation.tables, -1)),
        "cos_sin cache",
        "table",
        rivals=_OF_FACTORS,
        lacks=_in_pairs,
    ),
    "freqs_cis": Parameter(
        _freqs_cis,
        kind="table",
        rivals=_OF_FACTORS,
        lacks=lambda names, d: "" if (d.tables, d.arrays) == ("full-2d", "torch") else _in_pairs(names, d),
    ),
    "freqs": Parameter(
        lambda call: _table(call, "freqs"),
        kind="table",
        takes=lambda *_: {"table_of": ("angles",), "table_dtype": None},
        lacks=lambda names, _: "takes the place of the other tables" if len(names & TABLES) > 1 else "",
    ),
    "use_1_row_sin_cos": Parameter(lambda call: call.job.case.source == "one-row"),
    "inv_freq": Parameter(_named("inv_freq"), "inv_freqs"),
    "base": Parameter(
        _named("base"),
        "theta rope_theta freq_base rope_base rotary_base rotary_emb_base base_theta",
        where="both",
    ),
    "magnitude": Parameter(_named("magnitude"), "mscale attn_factor attention_scaling"),
    "config": Parameter(
        lambda call: call.config, "cfg rope_config model_config args", declines=_other_sections, where="both"
    ),
    "rope_parameters": Parameter(lambda call: call.config.get("rope_parameters"), where="constructor"),
    "rope_scaling": Parameter(lambda call: call.config.get("rope_scaling"), where="constructor"),
    "layer_type": Parameter(lambda call: LAYER_TYPE, where="both", despite_default=lambda names: False),
    "positions": Parameter(
        _positions,
        "position_ids pos_ids pos position input_pos token_positions",
        "place",
        takes=_by_positions,
    ),
    "offsets": Parameter(
        _offsets,
        "seqlen_offsets seqlen_offset start_positions",
        "place",
        rivals="positions",
        takes=_by_offsets,
        declines=_one_offset_a_sequence,
    ),
    "offset": Parameter(
        _offset,
        "start_pos start_position position_offset pos_offset past_len past_length past_key_values_length",
        "place",
        rivals="positions offsets cu_seqlens",
        takes=_by_one_offset,
        lacks=_by_row,
        declines=_one_offset_for_all,
    ),
    "seq_len": Parameter(
        lambda call: call.job.case.seq if "offset" in call.names else context_length(call.job.case),
        "seqlen seq_length sequence_length",
        declines=_outside_a_table,
        despite_default=lambda names: not names & (PLACES - {"offset"}),
    ),
    "max_length": Parameter(
        _max_length,
        "max_seq_len max_seq_length max_sequence_length max_position_embeddings max_positions max_position "
        "max_pos max_len context_length",
        declines=_outside_a_table,
        where="both",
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
        opposite="is_neox is_neox_style neox neox_style",
        where="both",
    ),
    "conjugate": Parameter(_named("conjugate"), "conj", takes=lambda *_: {"conjugate": _BOTH}),
    "inplace": Parameter(_named("inplace")),
    "rotary_dim": Parameter(
        _named("rotary_dim"), "rot_dim n_dims n_rot dims rope_dim rotary_ndims", where="both"
    ),
    "partial_rotary_factor": Parameter(
        lambda call: rope_config(call.job.case)["rope_parameters"]["partial_rotary_factor"],
        "rotary_pct rotary_percent rotary_percentage",
        rivals="rotary_dim",
        where="constructor",
    ),
    "rotary_start": Parameter(_named("rotary_start"), where="both"),
    "heads": Parameter(
        _named("heads"), "num_heads n_heads num_heads_q num_q_heads n_head num_attention_heads", where="both"
    ),
    "k_heads": Parameter(
        _named("k_heads"), "num_kv_heads n_kv_heads num_heads_k num_heads_v num_key_value_heads", where="both"
    ),
    "head_dim": Parameter(_named("head_dim"), "head_size d_head dim_head d_k kv_channels", where="both"),
    # In a call, an optional `dim` is more often an axis, and an optional `dtype` that of the arithmetic.
    "dim": Parameter(
        _dim,
        "d d_model hidden_size n_embd embed_dim embedding_dim embedding_size n_elem",
        where="both",
        despite_default=lambda names: False,
    ),
    "dtype": Parameter(lambda call: call.job.q.dtype, where="both", despite_default=lambda names: False),
    "device": Parameter(lambda call: call.job.q.device, where="both", despite_default=lambda names: False),
    **{
        name: Parameter(_named(name), kind="place" if name in spec.places else "", together=group[0])
        for spec in OPTIONAL
        for group in spec.parameters
        for name in group
    },
}
TABLES: set[str] = {name for name, row in PARAMETERS.items() if row.kind == "table"}
FACTORS = {*TABLES, "inv_freq", "base", "config"}  # whatever tells it the frequencies
PLACES: set[str] = {name for name, row in PARAMETERS.items() if row.kind == "place"}
