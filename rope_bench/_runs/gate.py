"""`verify --perf`: only the kernels that have passed are timed."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rope_bench._bindings.spec import Spec
from rope_bench._reports.merged import Merged
from rope_bench._reports.standings import summary_of
from rope_bench._results.reading import read_run
from rope_bench._results.records import NoteRecord
from rope_bench._runs.request import Request
from rope_bench._runs.run import execute
from rope_bench._runs.track import Progress
from rope_bench._workers.forkserver import ForkServer


def execute_in_turn(
    runs: Sequence[tuple[Request, Path]],
    resume: bool = False,
    progress: Progress | None = None,
    server: ForkServer | None = None,
) -> Merged:
    """One run, or a `verify` and then its timing. No file is written for a timing of no kernel."""
    (first, path), *later = runs
    execute(first, path, resume, progress, server)
    merged = Merged([read_run(path)], whole=False)
    for timing, timing_path in later:
        standings = zip(merged.kernels, summary_of(merged).standings, strict=True)
        passed = {kernel.records[0].backend: standing.tone == "good" for kernel, standing in standings}
        if specs := [_as_verified(spec, merged) for spec in timing.specs if passed.get(spec.label)]:
            execute(replace(timing, specs=specs), timing_path, resume, progress, server)
            merged = Merged([*merged.files, read_run(timing_path)], whole=False)
        untimed = (label for label, good in passed.items() if not good)
        merged.notes += (NoteRecord(backend=label, text="not timed, as it did not pass") for label in untimed)
    return merged


def _as_verified(spec: Spec, verified: Merged) -> Spec:
    """An object in this process is not loaded again, so it is still the kernel that passed."""
    versions = {record.backend: record.source for record in verified.backends}
    return spec if spec.live is None else replace(spec, version=versions[spec.label])
