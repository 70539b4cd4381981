"""Stores what `inspect` or `inspect_model` finds. No kernel is called, so there is no worker."""

import hashlib
import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from rope_bench._errors import UsageError
from rope_bench._recordings.rows import Inspection
from rope_bench._results.records import BackendRecord, EndRecord, RunRecord
from rope_bench._results.writing import ResultsFile
from rope_bench._runs.run import environment
from rope_bench._version import __version__


def store(inspect: Callable[[], Inspection], path: Path) -> None:
    if path.is_file() and path.stat().st_size:
        raise UsageError(f"{path} already exists; choose another --out, or remove it")
    started, clock = datetime.now(UTC), time.monotonic()
    found = inspect()
    header = RunRecord(
        command="inspect",
        started=started.isoformat(timespec="seconds"),
        version=__version__,
        suites=[found.model] if found.model else [],
        plan=hashlib.sha256(repr([row["case"] for row in found.rows]).encode()).hexdigest()[:16],
        environment=environment(),
        unread=found.unread,
    )
    count, owner = len(found.rows), {"backend": found.name, "device": found.device}
    file = ResultsFile(path, header, resume=False)
    try:
        file.write(
            BackendRecord(
                backend=found.name, device=found.device, named=False, planned=count, supported=count
            )
        )
        for ordinal, row in enumerate(found.rows):
            file.write_row(owner | {"ordinal": ordinal, "interpreted": False} | row)
        file.write(EndRecord(seconds=round(time.monotonic() - clock, 3)))
    finally:
        file.close()
