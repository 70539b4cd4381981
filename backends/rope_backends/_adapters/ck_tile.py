"""The header with ck_tile's host reference, `reference_batched_rotary_position_embedding`."""

import os
import shlex
from ctypes import byref
from pathlib import Path

import torch

from rope_backends._adapters._importing import existing_file, file_version
from rope_backends._adapters._lone_sources import View, compiled
from rope_backends._adapters._preconditions import why_not_plain_span
from rope_backends._adapters._tensors import HEADS, SEQ
from rope_bench import Case, Job, Launch, Profile, Unavailable, torch_device


class CkTileBackend:
    def __init__(self, path: str) -> None:
        self._path = existing_file(path)

    def open(self, device: str | None) -> Profile:
        if torch_device(device or "cpu") != "cpu":
            raise Unavailable("it runs on a CPU only")
        compiler = shlex.split(os.environ.get("CXX") or "c++")
        flags = "-O2", "-fPIC", f"-I{Path(torch.__file__).parent / 'include'}"  # for the 16-bit types
        self._library = compiled("ck_tile.cpp", self._path, [*compiler, *flags])
        return Profile(
            tensors="cpu",
            axes={
                "source": ("table", "one-row", "batch-table"),
                "table_dtype": ("same",),
                "conjugate": (False,),
                "backward": (False,),
                "inplace": (False,),  # each element of the result reads its partner from the input
            },
            library=file_version(self._path),
        )

    def why_unsupported(self, case: Case) -> str | None:
        return why_not_plain_span(case)

    def prepare(self, job: Job) -> Launch:
        case = job.case
        rotate = self._library[f"rotate_{case.dtype}"]
        rotate.restype = None
        tables = [table.expand(case.batch, -1, -1) for table in (job.cos, job.sin)]
        calls = [
            [byref(View.of(part)) for part in (x.transpose(SEQ, HEADS), *tables, out.transpose(SEQ, HEADS))]
            for x, out in ((job.q, job.q_out), (job.k, job.k_out))
        ]
        adjacent, one_row = case.pairing == "adjacent", case.source == "one-row"

        def launch() -> None:
            for views in calls:
                rotate(*views, adjacent, one_row)

        return launch
