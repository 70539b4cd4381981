"""The parent's handle on a backend: calls that survive a crash or a hang."""

import os
import signal
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

import psutil

from rope_bench._cases.grid import Grid
from rope_bench._cases.planning import Planned
from rope_bench._errors import Unavailable
from rope_bench._workers.forkserver import ForkServer
from rope_bench._workers.messages import OVERRUN_MARK, Opening, Result, WorkerLost

if TYPE_CHECKING:
    from rope_bench._workers.service import Service

_OPENING_SECONDS = 900.0  # a first build of an extension can take minutes
_PLANNING_PATIENCE = 100.0
_LOG_TAIL_BYTES = 2000
_LINES_OF_A_HANG, _LONGEST_LINE = 3, 300
_WATCH_SECONDS = 0.25
_SIGNAL_NAMES = {known.value: known.name for known in signal.Signals}  # most real-time signals have none


class Interrupted(Exception):
    """The run is being stopped, so a lost worker is nobody's fault."""


class Worker:
    """Starts on the first call, and again after it is lost. With no server it runs in this process."""

    def __init__(self, server: ForkServer | None, opening: Opening, timeout: float) -> None:
        self._server, self.opening, self._timeout = server, opening, timeout
        self._process: tuple[int, Connection] | None = None
        self._service: Service | None = None
        self._lost: WorkerLost | None = None

    def fresh(self) -> "Worker":
        return Worker(self._server, self.opening, self._timeout)

    @property
    def isolated(self) -> bool:
        return self._server is not None

    def call(self, method: str, *arguments: object, patience: float = 1.0) -> Any:
        """Call a method of `Service`, waiting `patience` times the timeout. Raises WorkerLost."""
        if self._server is None:
            return self._call_here(method, arguments)
        try:
            if self._process is None:
                self._start(self._server)
            return self._exchange((method, arguments), self._timeout * patience)
        except (WorkerLost, Unavailable, OSError):
            if self._server.closed:
                raise Interrupted from None
            raise

    def plan(self, grids: Sequence[Grid]) -> list[Planned]:
        planned: list[Planned] = self.call("plan", grids, patience=_PLANNING_PATIENCE)
        return planned

    def _call_here(self, method: str, arguments: Sequence[object]) -> Any:
        from rope_bench._workers.service import Service

        if self._lost:
            raise self._lost
        self._service = self._service or Service(self.opening)
        try:
            return self._service.answer(method, arguments)
        except WorkerLost as lost:
            reason = f"{lost.result.reason}; with --no-isolate, nothing more can run on this device"
            self._lost = WorkerLost(replace(lost.result, reason=reason))
            raise self._lost from None

    def _start(self, server: ForkServer) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the worker)
        self._process = server.spawn(self._log.fileno())
        try:
            self._exchange(self.opening, _OPENING_SECONDS)
        except WorkerLost as lost:
            raise Unavailable(f"it was lost while opening: {lost.result.reason}") from None

    def _exchange(self, request: object, seconds: float) -> Any:
        assert self._process is not None
        (pid, connection), deadline = self._process, time.monotonic() + seconds
        try:
            connection.send(request)
            while not connection.poll(min(seconds, _WATCH_SECONDS)):
                # A process that the kernel has forked keeps the connection of a dead worker open.
                if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                    raise EOFError
                if time.monotonic() >= deadline:
                    reason = f"no answer within {seconds:.4g} s{_quoted(self._last_lines(_LINES_OF_A_HANG))}"
                    self.close()
                    raise WorkerLost(Result("timeout", reason, "unknown"))
            raised, value = connection.recv()
        except (EOFError, ConnectionError, psutil.NoSuchProcess):
            raise WorkerLost(self._post_mortem()) from None
        if raised:
            self.close()
            raise value
        return value

    def _last_lines(self, count: int) -> str:
        size = os.fstat(self._log.fileno()).st_size
        tail = os.pread(self._log.fileno(), _LOG_TAIL_BYTES, max(0, size - _LOG_TAIL_BYTES))
        lines = [line.strip() for line in tail.decode(errors="replace").splitlines() if line.strip()]
        return " | ".join(line[:_LONGEST_LINE] for line in lines[-count:])

    def _post_mortem(self) -> Result:
        line, code = self._last_lines(1), self.close()
        if line.startswith(OVERRUN_MARK):
            return Result("crash", f"it touches memory {line.removeprefix(OVERRUN_MARK)}", "out-of-bounds")
        name = _SIGNAL_NAMES.get(-code, f"signal {-code}")
        ending = f"died of {name}" if code < 0 else f"exited with status {code}"
        return Result("crash", f"its process {ending}{_quoted(line)}", "unknown")

    def close(self) -> int:
        if self._process is None or self._server is None:
            return 0
        (pid, connection), self._process = self._process, None
        code = 0 if self._server.closed else self._server.reap(pid)
        connection.close()
        self._log.close()
        return code


def _quoted(output: str) -> str:
    return f"; its last output: {output}" if output else ""
