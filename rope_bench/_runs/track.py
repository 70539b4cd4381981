"""One backend's part in a run: its worker, its plan, and the rows so far."""

import hashlib
import shlex
import threading
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace

from rope_bench._bindings.declaration import as_flag
from rope_bench._bindings.spec import Spec
from rope_bench._cases.case import Case, all_axes, case_id, case_text
from rope_bench._cases.coverage import untested_values
from rope_bench._cases.planning import Planned
from rope_bench._cases.scaling import context_length
from rope_bench._devices import DEFAULT_CACHE
from rope_bench._diagnosis.in_parent.checking import Checker
from rope_bench._diagnosis.in_parent.findings import Failure
from rope_bench._errors import Unavailable, UnknownDevice
from rope_bench._results.records import FAILING, KEY, SYMPTOM, BackendRecord, NoteRecord, Symptom
from rope_bench._results.writing import ResultsFile
from rope_bench._runs.request import Request
from rope_bench._wording import counted
from rope_bench._workers.forkserver import ForkServer
from rope_bench._workers.messages import Opening, Result, Survey, WorkerLost
from rope_bench._workers.worker import PLANNING_PATIENCE, Worker

_MOST_IN_A_ROW = {"crash": 32, "timeout": 4}
_MOST_SECONDS = 170.0
_FEWEST = 3  # however long the timeout, a hang or two cost only their own cases
_UNCAPTURED = "it cannot always be captured in a graph; where it cannot, graph replay is not tested"


class Progress(Protocol):
    def start(self, label: str, total: int) -> None: ...
    def advance(self, label: str, failed: bool) -> None: ...


class Task(NamedTuple):
    ordinal: int
    planned: Planned


class Losses:
    """When to give up on a kernel that keeps crashing or hanging."""

    def __init__(self) -> None:
        self._count, self._seconds = 0, 0.0
        self._in_a_row: Counter[str] = Counter()

    def add(self, status: str, seconds: float) -> str:
        """Take a case's status and time, and return the reason to give up, if there is one now."""
        if status not in _MOST_IN_A_ROW:
            if status not in ("unsupported", "xfail"):
                self._in_a_row.clear()
            return ""
        self._count += 1
        self._in_a_row[status] += 1
        self._seconds += seconds
        too_slow = self._count >= _FEWEST and self._seconds > _MOST_SECONDS
        if too_slow or self._in_a_row[status] >= _MOST_IN_A_ROW[status]:
            return f"it keeps {'crashing' if status == 'crash' else 'hanging'}"
        return ""


class Track:
    """Opens the backend and plans its cases. `unavailable` says why, if that could not be done."""

    def __init__(self, request: Request, spec: Spec, server: ForkServer | None, threads: int | None) -> None:
        self.request, self.spec, self.label, selection = request, spec, spec.label, request.selection
        timing = request.command == "perf"
        how = request.device, request.arithmetic, request.angles, threads, timing
        opening = Opening(spec, *how, keeps_frequencies=bool(selection.layers), stated=selection.stated)
        self.worker, self.checker = Worker(server, opening, request.timeout), Checker()
        self.unavailable, self.stopped, self.unknown_device = "", "", False
        self.description, self.survey = BackendRecord(backend=spec.label, named=spec.named), Survey()
        self.tasks: list[Task] = []
        self.passes: list[Case] = []
        self.failures: list[Failure] = []
        self._uncaptured, self._past_the_bound = False, 0
        # As each row left them; None where it cannot say.
        self._unseen_lines: list[frozenset[int] | None] = []
        self._lock, self._losses = threading.Lock(), Losses()
        try:
            if not spec.version:
                self.worker.pin_version()
            self.worker.discover()
            self.description = self.worker.ask(lambda service: service.describe(), needs_device=False)
            self.survey = self.worker.ask(lambda service: service.survey(selection), PLANNING_PATIENCE, False)
        except Unavailable as error:
            self.unavailable, self.unknown_device = str(error), isinstance(error, UnknownDevice)
        except WorkerLost as lost:
            self.unavailable = f"it was lost while its cases were planned: {lost.result.reason}"
        self.plan = [p for p in self.survey.plan if not selection.ids or case_id(p.case) in selection.ids]

    @property
    def _answers_for_the_model(self) -> bool:
        """A library that is timed unasked need not take a whole model, nor need a run of single cases."""
        asked = self.spec.named or self.request.command == "verify"
        return asked and not self.request.selection.ids

    def _needs(self) -> dict[str, list[int]]:
        layers = self.request.selection.layers if self._answers_for_the_model else {}
        asked = {grid.need for grids in layers.values() for grid in grids} - set(layers)
        needs: dict[str, list[int]] = {}
        for ordinal, planned in enumerate(self.plan):
            for need in filter(asked.__contains__, planned.needs):
                needs.setdefault(need, []).append(ordinal)
        return needs

    @property
    def share(self) -> list[Task]:
        index, count = self.request.shard
        return [Task(n, planned) for n, planned in enumerate(self.plan) if n % count == index - 1]

    def backend_record(self) -> BackendRecord:
        ids = " ".join(case_id(planned.case) for planned in self.plan)
        supported = Counter(planned.grid for planned in self.plan if not planned.unsupported)
        steered = [grid.name for grid in self.request.selection.grids if grid.steer]
        return replace(
            self.description,
            baseline=self.spec.is_baseline,
            unavailable=self.unavailable,
            planned=len(self.share),
            supported=supported.total(),
            steered={name: supported[name] for name in steered},
            uncovered=self.survey.unmet_needs if self._answers_for_the_model else [],
            needs=self._needs(),
            not_tested=self.survey.not_tested,
            source=self.spec.version or self.worker.version,
            cases=hashlib.sha256(ids.encode()).hexdigest()[:16],
        )

    def begin(self, file: ResultsFile, progress: Progress | None) -> None:
        """Write the backend's record, and take up what a resumed file already holds."""
        self._file, self._progress, label = file, progress, self.label
        earlier = [old for old in file.earlier.backends if old.backend == label] if file.earlier else []
        if not earlier:
            file.write(self.backend_record())
            if lost := untested_values(self.request.selection.values, self.plan):
                self._note(f"not tested, as no case that it supports has them: {' '.join(lost)}")
            if self.survey.remedy:
                self._note(f"{self.survey.remedy} would make it run")
        done: set[int] = set()
        if file.earlier:
            self._unseen_lines.append(None)
            rows = file.earlier.rows
            for row in rows[rows["backend"] == label].fillna({"cause": ""}).to_dict("records"):
                done.add(row["ordinal"])
                self._count(self.plan[row["ordinal"]].case, row)  # type: ignore[arg-type]
                self.request.known_failures.applied(row)  # type: ignore[arg-type]
        self.tasks = [task for task in self.share if task.ordinal not in done]
        if progress and self.tasks:
            progress.start(label, len(self.tasks))

    def row(self, task: Task, result: Result, seconds: float) -> Mapping[str, Any]:
        """With the known failures applied. A crash or a hang is charged those seconds."""
        case = task.planned.case
        row: Mapping[str, Any] = {
            "backend": self.label,
            "device": self.description.device,
            "case": case_id(case),
            "grid": task.planned.grid,
            "ordinal": task.ordinal,
            "status": result.status,
            "reason": str(result.reason),
            "interpreted": result.interpreted or self.description.interpreted,
            **all_axes(case),
            "cause": result.cause,
            SYMPTOM: result.symptom,
            KEY: result.key or None,
            **result.columns,
        }
        row = self.request.known_failures.applied(row)
        self.stopped = self.stopped or self._losses.add(row["status"], seconds)
        return row

    def record(self, task: Task, result: Result, seconds: float) -> None:
        with self._lock:
            self._file.write_row(row := self.row(task, result, seconds))
            self._count(task.planned.case, row)
            if result.uncaptured and not self._uncaptured:
                self._uncaptured = True
                self._note(_UNCAPTURED)
            if not task.planned.unsupported:
                self._unseen_lines.append(result.unseen_lines)
            if self._progress:
                self._progress.advance(self.label, row["status"] in FAILING)

    def _count(self, case: Case, row: Mapping[str, Any]) -> None:
        if row["status"] == "pass":
            self.passes.append(case)
        elif row[SYMPTOM] == Symptom.PAST_THE_BOUND:
            self._past_the_bound += 1
        elif row["status"] in FAILING:
            failure = Failure(case, row["status"], row["cause"], row[KEY] or "", row["reason"], row[SYMPTOM])
            self.failures.append(failure)
            if (limit := self.request.max_failures) and len(self.failures) >= limit:
                self.stopped = f"it reached --max-failures {limit}"

    def command(self, case: Case, verb: str = "verify") -> str:
        """The one that runs this case alone."""
        request, words = self.request, ["rope-bench", verb, "-b", self.spec.text]
        for flag in ("device", "arithmetic", "angles"):
            if value := getattr(request, flag):
                words += [f"--{flag}", value]
        if verb == "perf" and request.cache != DEFAULT_CACHE:
            words += ["--cache", request.cache]
        declared = [as_flag(dict(self.spec.declared))] if self.spec.declared else []
        return " ".join([shlex.join(words), *declared, shlex.join(["--case", case_text(case)])])

    def give_up_for(self, error: Unavailable) -> None:
        self.stopped = f"it cannot run here: {error}"

    def conclude(self) -> None:
        """Write what is known only after the last row."""
        if self.stopped:
            self._note(f"given up on, as {self.stopped}")
        if self._past_the_bound:
            held = max((context_length(c) - 1 for c in self.passes if c.source == "angles"), default=0)
            self._note(
                f"its angles were held to their bound up to position {held:,}, and no further. "
                f"{counted(self._past_the_bound, 'case')} reached further, where "
                f"angles={self.description.angles} would let a wrong position pass. "
                'To have those judged, declare angles="exact"'
            )
        known = [lines for lines in self._unseen_lines if lines is not None]
        watched = self.request.command == "verify" and self.description.file
        if watched and known and len(known) == len(self._unseen_lines) and not self.stopped:
            self._file.write(replace(self.backend_record(), never_ran=sorted(frozenset.intersection(*known))))

    def _note(self, text: str) -> None:
        self._file.write(NoteRecord(backend=self.label, text=text))
