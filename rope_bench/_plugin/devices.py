"""`--device`, for backends that run on torch's own devices."""

import re

import torch

from rope_bench._errors import Unavailable


def torch_device(requested: str | None) -> str:
    """ "cpu" or "cuda:N". With no request, the GPU if torch has one."""
    name = (requested or ("cuda" if torch.cuda.is_available() else "cpu")).lower()
    if name == "cpu":
        return name
    if not (match := re.fullmatch(r"(?:cuda|gpu)(?::(\d+))?", name)):
        raise Unavailable(f"--device {requested} is not a torch device; use cpu, cuda or cuda:N")
    if not torch.cuda.is_available():
        raise Unavailable(why_no_gpu())
    if (index := int(match[1] or 0)) >= torch.cuda.device_count():
        raise Unavailable(f"there is no cuda:{index}; torch sees {torch.cuda.device_count()} GPUs")
    return f"cuda:{index}"


def why_no_gpu() -> str:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} has no CUDA; it needs an NVIDIA GPU and a CUDA build of torch"
    return "torch sees no GPU; it needs an NVIDIA GPU and its driver (check nvidia-smi)"


def runs_on_cpu(requested: str | None) -> bool:
    try:
        return torch_device(requested) == "cpu"
    except Unavailable:
        return not torch.cuda.is_available()
