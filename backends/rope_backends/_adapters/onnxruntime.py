"""onnxruntime's two RotaryEmbedding operators on the CPU, bound to the job's own memory."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import torch

from rope_backends._adapters._importing import require
from rope_backends._adapters._preconditions import why_not_one_position, why_not_plain_span
from rope_backends._adapters._versions import Tested
from rope_bench import Case, Job, Launch, Profile, Unavailable, UsageError, torch_device

TESTED = Tested("onnxruntime", "1.23.0", "1.32.0")  # 1.22 cannot load a model of opset 23
_ADVICE = "pip install onnxruntime onnx"
_DOMAINS = {"onnx": ("", 23), "microsoft": ("com.microsoft", 1)}
ELEMENT_TYPES = {torch.float32: 1, torch.int32: 6, torch.int64: 7, torch.float16: 10}  # of TensorProto
_IR_VERSION = 11  # the first with opset 23; onnx's own default may be too new for the runtime
_Node = tuple[str, Sequence[str], Sequence[str], Mapping[str, float]]  # operator, inputs, outputs, attributes


class OnnxRuntimeBackend:
    def __init__(self, domain: str = "onnx") -> None:
        if domain not in _DOMAINS:
            raise UsageError.unknown("operator domain", domain, _DOMAINS)
        self._domain = domain

    def open(self, device: str | None) -> Profile:
        library = cpu_library(device)
        standard = self._domain == "onnx"
        return Profile(
            tensors="cpu",
            assumes=("dense-tables", "dense-positions"),  # an ONNX tensor has no strides
            axes={
                "dtype": ("float32", "float16"),
                "source": ("table", "position-table", *(["batch-table"] if standard else [])),
                "layout": ("contiguous", "heads-first", "misaligned"),
                "table_dtype": ("same",),
                "conjugate": (False,),
                "backward": (False,),
                "inplace": (False,),
                "out_layout": ("same",),
            },
            library=f"{library}, {'opset 23' if standard else 'com.microsoft'}",
        )

    def why_unsupported(self, case: Case) -> str | None:
        return why_not_plain_span(case) or why_not_one_position(case)

    def prepare(self, job: Job) -> Launch:
        case = job.case
        inputs, outputs = self._shared_inputs(job), {}
        shared = tuple(inputs)
        heads = {"q": case.heads} | ({"k": case.k_heads} if case.k_heads else {})
        for name, x, out in zip(heads, (job.q, job.k), (job.q_out, job.k_out), strict=False):
            inputs[name], outputs[f"{name}_out"] = _dense(x, case), _dense(out, case)
        # com.microsoft takes more tokens than table rows only if told that the sequences are packed.
        packed = {"is_packed_batching": 1} if self._domain == "microsoft" and case.seq > len(job.cos) else {}
        session = _session(
            self._domain,
            tuple((name, ELEMENT_TYPES[x.dtype]) for name, x in inputs.items()),
            shared,
            tuple(heads.items()),
            interleaved=case.pairing == "adjacent",
            rotary_embedding_dim=case.rotary_dim if case.partial else 0,
            **packed,
        )
        return bound_to(session, inputs, outputs)

    def _shared_inputs(self, job: Job) -> dict[str, torch.Tensor]:
        """The inputs after the first, in the operator's order."""
        tables = {"cos": job.cos, "sin": job.sin}
        if self._domain == "onnx":
            return tables if job.case.source == "batch-table" else tables | {"positions": job.positions[0]}
        if job.case.source == "table":
            return {"positions": job.constant("the first position", torch.tensor([0]))} | tables
        return {"positions": job.positions[0]} | tables


def cpu_library(device: str | None) -> str:
    if torch_device(device or "cpu") != "cpu":
        raise Unavailable("this adapter uses onnxruntime's CPU provider; use --device cpu")
    library = TESTED.admit(require("onnxruntime", _ADVICE).__version__)
    require("onnx", _ADVICE)
    return library


def bound_to(session: Any, inputs: dict[str, torch.Tensor], outputs: dict[str, torch.Tensor]) -> Launch:
    binding = session.io_binding()
    for bind, tensors in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, x in tensors.items():
            # An empty tensor's data_ptr() is null, which onnxruntime refuses.
            address = x.data_ptr() or x.untyped_storage().data_ptr()
            bind(name, "cpu", 0, ELEMENT_TYPES[x.dtype], tuple(x.shape), address)
    return partial(session.run_with_iobinding, binding)


def _dense(x: torch.Tensor, case: Case) -> torch.Tensor:
    """The same memory as [batch, heads, seq, head_dim] or [batch, seq, heads × head_dim]."""
    if case.layout == "heads-first":
        return x.transpose(1, 2)
    return x.view(case.batch, case.seq, x.shape[2] * case.head_dim)


@lru_cache(maxsize=8)
def _session(
    domain: str,
    inputs: tuple[tuple[str, int], ...],
    shared: tuple[str, ...],
    heads: tuple[tuple[str, int], ...],
    **attributes: int,
) -> Any:
    """One graph with a node for q and a node for k."""
    nodes = [
        ("RotaryEmbedding", [x, *shared], [f"{x}_out"], {"num_heads": n, **attributes}) for x, n in heads
    ]
    return one_graph(domain, nodes, inputs)


def one_graph(domain: str, nodes: Sequence[_Node], inputs: Sequence[tuple[str, int]]) -> Any:
    """Its session. Every output has the type of its node's first input."""
    runtime, helper = require("onnxruntime", _ADVICE), require("onnx.helper", _ADVICE)
    (prefix, opset), kinds = _DOMAINS[domain], dict(inputs)
    graph = helper.make_graph(
        [helper.make_node(*node[:3], domain=prefix, **node[3]) for node in nodes],
        "rope",
        [helper.make_tensor_value_info(name, kind, None) for name, kind in inputs],
        [helper.make_tensor_value_info(x, kinds[ins[0]], None) for _, ins, outs, _ in nodes for x in outs],
    )
    model = helper.make_model(
        graph, opset_imports=[helper.make_opsetid(prefix, opset)], ir_version=_IR_VERSION
    )
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Threads that spin on after a run would slow whichever backend is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return runtime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
