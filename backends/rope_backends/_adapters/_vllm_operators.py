"""vLLM's operators: those of the installed library, or built one by one from its csrc folder."""

import importlib.metadata
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch

from rope_backends._adapters._importing import folder_with, require
from rope_backends._adapters._signatures import (
    Parameter,
    declared_parameters,
    function_named,
    require_fit,
    schema_parameters,
)
from rope_backends._adapters._versions import Tested
from rope_backends._building import built, nvcc_flags, sources_digest
from rope_bench import Unavailable

TESTED = Tested("vllm", "0.35.0", "0.35.0")
_ADVICE = "pip install vllm, or give the folder of its sources after a colon"
_FLAGS = [
    *("-std=c++20", "-DNDEBUG", "-DUSE_CUDA", "-DENABLE_FP8", "-DTORCH_TARGET_VERSION=0x020B000000000000ULL"),
    *(f"-U__CUDA_NO_{name}__" for name in ("HALF_OPERATORS", "HALF2_OPERATORS")),
    *(f"-U__CUDA_NO_{name}_CONVERSIONS__" for name in ("HALF", "BFLOAT16")),
]
MUSE = "fused_muse_spark_qknorm_rope_kv_insert"


class _Operator(NamedTuple):
    namespace: str  # in the installed library
    file: str
    arguments: str  # a letter for the kind of each that the adapter passes
    function: str = "{name}"


_OPERATORS = {
    "rotary_embedding": _Operator("_C", "pos_encoding_kernels.cu", "TTOiTbib"),
    "fused_qk_norm_rope": _Operator("_C", "fused_qknorm_rope_kernel.cu", "TiiiifTTTbTi"),
    "fused_qknorm_rope_cache": _Operator(
        "_C", "fused_qknorm_rope_cache_kernel.cu", "TTTTTTTTTTTTiiiiffsfOO", "vllm::{name}"
    ),
    MUSE: _Operator("_C", f"{MUSE}_kernel.cuh", "TTiiifOiOOisOOOO", "{name}_typed<{head_dim}>"),
    "reshape_and_cache": _Operator("_C_cache_ops", "cache_kernels.cu", "TTTTTsTTb"),
    "reshape_and_cache_flash": _Operator("_C_cache_ops", "cache_kernels.cu", "TTTTTsTT"),
    "concat_and_cache_mla_rope_fused": _Operator("_C_cache_ops", "cache_kernels_fused.cu", "TTTTTbTTsT"),
}


class Operators:
    def __init__(self, path: str) -> None:
        self._sources = folder_with("pos_encoding_kernels.cu", path, "csrc") if path else None

    def version(self) -> str:
        if self._sources:
            self._digest = sources_digest(self._sources)
            return f"vllm sources sha256:{self._digest[:8]}"
        require("vllm", _ADVICE)
        version = TESTED.admit(importlib.metadata.version("vllm"))
        require("vllm._C_stable_libtorch", _ADVICE)
        return version

    def get(self, name: str, head_dim: int = 0) -> Any:
        """`head_dim` is for the operator that has a unit for each head size."""
        operator = _OPERATORS[name]
        if not self._sources:
            return _installed(name)
        for sibling, each in _OPERATORS.items():
            if each.file == operator.file:  # they are built and registered together
                require_fit(sibling, each.arguments, _declared(self._sources, sibling))
        unit = f"rope_bench_vllm_{Path(operator.file).stem}_{head_dim}"
        text, flags = _bound(self._sources, unit, operator.file, head_dim), [*nvcc_flags(), *_FLAGS]

        def build(tools: ModuleType, folder: str) -> None:
            (source := Path(folder, "unit.cu")).write_text(text)
            tools.load(
                unit,
                [str(source)],
                extra_cuda_cflags=flags,
                extra_ldflags=[f"-L{Path(tools.CUDA_HOME, 'lib64', 'stubs')}", "-lcuda"],
                extra_include_paths=[str(self._sources)],
                build_directory=folder,
                is_python_module=False,
            )

        torch.ops.load_library(built(unit, (self._digest, text, flags), build))
        return getattr(getattr(torch.ops, unit), name)


def _installed(name: str) -> Any:
    operator = _OPERATORS[name]
    if (found := getattr(getattr(torch.ops, operator.namespace), name, None)) is None:
        raise Unavailable(f"the adapter does not fit this version, which has no {name}")
    require_fit(name, operator.arguments, schema_parameters(found.default._schema))
    return found


def _declared(sources: Path, name: str) -> list[Parameter]:
    """As the sources have them: a schema that differs from its function would corrupt the arguments."""
    operator = _OPERATORS[name]
    if name == MUSE:
        found = declared_parameters(sources / f"{MUSE}_entry.h", r"#define VLLM_MUSE_SPARK_ENTRY_SIG (.*)")
    else:
        found = declared_parameters(sources / operator.file, function_named(name))
    # An optional tensor that was added later is left out, as vLLM's own schemas allow.
    passed = len(operator.arguments)
    return [Parameter(kind, n >= passed and kind == "Tensor?") for n, (kind, _) in enumerate(found)]


def _bound(sources: Path, unit: str, file: str, head_dim: int) -> str:
    """The file, with its operators registered under the name of the unit."""
    lines = [f'#include "{file}"', "#include <torch/csrc/stable/library.h>"]
    if head_dim:
        lines.append(f"VLLM_MUSE_SPARK_ENTRY(, {head_dim});")
    schemas, functions = "", ""
    for name, operator in _OPERATORS.items():
        if operator.file == file:
            arguments = ", ".join(
                f"{kind} a{n}{'=None' if has_default else ''}"
                for n, (kind, has_default) in enumerate(_declared(sources, name))
            )
            schemas += f'm.def("{name}({arguments}) -> ()");'
            function = operator.function.format(name=name, head_dim=head_dim)
            functions += f'm.impl("{name}", TORCH_BOX(&{function}));'
    lines += [f"STABLE_TORCH_LIBRARY({unit}, m) {{ {schemas} }}"]
    lines += [f"STABLE_TORCH_LIBRARY_IMPL({unit}, CUDA, m) {{ {functions} }}", ""]
    return "\n".join(lines)
