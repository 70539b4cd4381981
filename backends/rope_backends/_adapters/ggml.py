"""The rope operators of a build of ggml or llama.cpp, on any of its backends, as `ggml:PATH`."""

import ctypes

import torch
from packaging.version import Version

from rope_backends._adapters._ggml_devices import find_device
from rope_backends._adapters._ggml_library import Ggml, find_library
from rope_backends._adapters._ggml_operands import ggml_positions, ggml_tensors, why_not_ggml
from rope_backends._adapters._ggml_parameters import SCALINGS, alternates, ggml_parameters, kernel_mode
from rope_backends._adapters._ggml_runtime import TYPES, GgmlRuntime
from rope_backends._adapters._versions import Tested
from rope_bench import Case, Job, Launch, Profile, Unavailable

# An older build may lack the alternating mode, and would silently take it for the blocked one.
TESTED = Tested("ggml", "0.9.5", "1.0.0")
# Older backends say that they take bfloat16, and then abort.
_FIRST_WITH_BFLOAT16 = Version("1.0.0")
_MODES = {"norm": 0, "neox": 2, "multi": 8, "vision": 24}
_ALTERNATING = 40


class GgmlLibraryBackend:
    def __init__(self, path: str) -> None:
        self._path = find_library(path)

    def open(self, device: str | None) -> Profile:
        self._ggml = ggml = Ggml(self._path)
        version = ggml.version().decode() if ggml.has("version") else "unknown"
        library = f"{TESTED.admit(version)}, commit {ggml.commit().decode()}"
        self._device = find_device(ggml, device)
        self._runtime = GgmlRuntime(ggml, self._device)
        offered = ["float32", "float16"]
        if Version(version) >= _FIRST_WITH_BFLOAT16:
            offered.append("bfloat16")
        if not (dtypes := tuple(filter(self._takes, offered))):
            raise Unavailable(f"ggml's {self._device.name} backend has no rope operator")
        threads = f", threads: {torch.get_num_threads()}" if self._device.is_cpu else ""
        return Profile(
            tensors="cpu",
            frequencies="scaled",
            axes={
                "dtype": dtypes,
                "source": ("angles",),
                "scaling": SCALINGS,
                "out_layout": ("contiguous", "same"),
            },
            assumes=("constant-positions",),  # they are narrowed to int32 in `prepare`
            library=library,
            device=self._device.description,
            driver=self._device.name + threads,
            runtime=self._runtime,
        )

    def _takes(self, dtype: str) -> bool:
        ggml, context = self._ggml, self._runtime.context()
        x = ggml.new_tensor_1d(context, TYPES[getattr(torch, dtype)], 128)
        positions = ggml.new_tensor_1d(context, TYPES[torch.int32], 1)
        result = ggml.rope_ext(context, x, positions, None, 128, _MODES["norm"], 0, 1e4, 1, 0, 1, 0, 0)
        supported = self._runtime.supports(result)
        self._runtime.release()
        return supported

    def why_unsupported(self, case: Case) -> str | None:
        if reason := why_not_ggml(case):
            return reason
        if case.rotary_start and not self._ggml.has("rope_set_offset"):
            return "a later span needs ggml_rope_set_offset, which this build lacks"
        if case.layout.startswith("sparse") and not self._device.is_cpu:
            return "the gaps of a sparse tensor cannot be copied to the device"
        if case.layout == "contiguous":
            return None
        if case.inplace:
            return "turns backwards in place on a contiguous tensor only" if _turns_back(case) else None
        return (
            "writes a contiguous result" if case.out_layout == "same" and case.layout != "expanded" else None
        )

    def prepare(self, job: Job) -> Launch:
        case, ggml, runtime = job.case, self._ggml, self._runtime
        context = runtime.context()
        parameters = ggml_parameters(job, unrounded_yarn=ggml.has("rope_set_truncate"))
        positions = runtime.view(context, job.constant("positions", ggml_positions(job).flatten()))
        factors = None
        if parameters.factors is not None:
            factors = runtime.view(context, job.constant("freq_factors", parameters.factors))
        sections = [(ctypes.c_int * 4)(*parameters.sections)] if parameters.sections else []
        mode = _ALTERNATING if alternates(case) else _MODES[kernel_mode(case)]
        settings = parameters.n_dims, *sections, mode, parameters.n_ctx_orig, *parameters.floats
        form = "_back" if _turns_back(case) else "_inplace" if case.inplace else ""
        operator = getattr(ggml, f"rope_{'multi' if sections else 'ext'}{form}")
        results = []
        for x, out in ggml_tensors(job):
            result = operator(context, runtime.view(context, x), positions, factors, *settings)
            if case.rotary_start:
                ggml.rope_set_offset(result, case.rotary_start)
            if not parameters.truncate:
                ggml.rope_set_truncate(result, False)
            if form == "_inplace":
                ggml.backend_view_init(result)
            else:
                # `_back` has no form in place, but ggml's allocator too may lay its result over its input.
                runtime.place(context, result, out)
            results.append(result)
        return runtime.launcher(context, results) if results else lambda: None


def _turns_back(case: Case) -> bool:
    return case.conjugate != case.backward
