"""An opened backend, with all that the harness knows about it."""

import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from rope_bench._cases.planning import Scope
from rope_bench._cases.spelling import CHOICES, axis_name, spelled_axes
from rope_bench._checks.accuracy import Contract
from rope_bench._errors import UsageError
from rope_bench._plugin.protocol import Backend, Profile, Runtime
from rope_bench._plugin.runtimes import CudaRuntime, HostRuntime
from rope_reference._bound import Angles, Arithmetic


@dataclass
class Subject:
    backend: Backend
    profile: Profile
    runtime: Runtime
    contract: Contract
    guards_allocations: bool = True

    @property
    def scope(self) -> Scope:
        return Scope(self.runtime.kind, self.profile.axes, self.profile.takes_k, self.backend.why_unsupported)


def open_subject(
    backend: Backend, device: str | None, arithmetic: Arithmetic | None, angles: Angles | None
) -> Subject:
    profile = backend.open(device)
    profile = replace(profile, axes=_spelled(profile.axes))
    native = HostRuntime() if profile.tensors == "cpu" else CudaRuntime(profile.tensors)
    if not profile.device:
        on_cpu = profile.tensors == "cpu"
        profile = replace(
            profile,
            device=cpu_name() if on_cpu else torch.cuda.get_device_name(profile.tensors),
            driver=f"threads: {torch.get_num_threads()}" if on_cpu else _cuda_driver(),
        )
    contract = Contract(arithmetic or profile.arithmetic, angles or profile.angles, profile.frequencies)
    return Subject(backend, profile, profile.runtime or native, contract)


def _spelled(axes: Mapping[str, Sequence[object]]) -> dict[str, Sequence[object]]:
    """A value that is spelled otherwise would match no case, and so go untested."""
    try:
        named = {axis_name(name): values for name, values in axes.items()}
        return named | spelled_axes(
            {a: v if isinstance(v, str) else list(v) for a, v in named.items() if a in CHOICES and v}
        )
    except UsageError as error:
        raise UsageError(f"Profile.axes: {error}") from None


def cpu_name() -> str:
    return _found(Path("/proc/cpuinfo"), r"model name\s*: (.+)") or platform.processor() or "CPU"


def _cuda_driver() -> str:
    version = _found(Path("/proc/driver/nvidia/version"), r"\s(\d+\.\d+[.\d]*)\s")
    return f"driver {version or 'unknown'}, CUDA {torch.version.cuda}"


def _found(path: Path, pattern: str) -> str | None:
    match = re.search(pattern, path.read_text()) if path.exists() else None
    return match[1].strip() if match else None
