"""The parent's handle on a backend: calls that survive a crash or a hang."""

import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

import cloudpickle
import psutil

from rope_bench._bindings.files import Version
from rope_bench._cases.case import Case
from rope_bench._errors import HarnessFault, Unavailable, UsageError
from rope_bench._results.records import Symptom
from rope_bench._stages.explanation import TRACE
from rope_bench._workers.forkserver import ForkServer
from rope_bench._workers.leaks import Gauge
from rope_bench._workers.messages import OVERRUN_MARK, Opening, Result, WorkerLost

if TYPE_CHECKING:
    from rope_bench._workers.service import Service

_Answer = TypeVar("_Answer")
_OPENING_SECONDS = 900.0  # a first build of an extension can take minutes
PLANNING_PATIENCE = 100.0
_KEPT_BYTES, _LONGEST_LINE = 2000, 300
_LAST_WORDS_SECONDS = 1.0
_LINES_OF_A_HANG = 3
_WATCH_SECONDS = 0.25
_SIGNAL_NAMES = {known.value: known.name for known in signal.Signals}  # most real-time signals have none


class Interrupted(Exception):
    """The run is being stopped, so a lost worker is nobody's fault."""


class Log:
    """Only the end of what a worker prints, so that no disk fills. Hand `entrance` over, then close it."""

    def __init__(self) -> None:
        outlet, self.entrance = os.pipe()
        self._tail = b""
        self._reader = threading.Thread(target=self._read, args=(outlet,), daemon=True)
        self._reader.start()

    def _read(self, outlet: int) -> None:
        while chunk := os.read(outlet, 2**16):
            self._tail = (self._tail + chunk)[-_KEPT_BYTES:]
        os.close(outlet)

    def last_lines(self, count: int) -> str:
        """Of a worker that has ended. A process that it set free may still hold the pipe."""
        self._reader.join(_LAST_WORDS_SECONDS)
        lines = [line.strip() for line in self._tail.decode(errors="replace").splitlines() if line.strip()]
        return " | ".join(line[:_LONGEST_LINE] for line in lines[-count:])


class Worker:
    """Starts on the first call, and again after it is lost. With no server it runs in this process."""

    def __init__(self, server: ForkServer | None, opening: Opening, timeout: float) -> None:
        self._server, self.opening, self._timeout = server, opening, timeout
        self._process: tuple[int, Connection] | None = None
        self._service: Service | None = None
        self._lost: WorkerLost | None = None
        self._version: Version | None = None
        self._folder = Path.cwd()

    def fresh(self) -> "Worker":
        other = Worker(self._server, self.opening, self._timeout)
        other._version = self._version
        return other

    def pin_version(self) -> None:
        """From now on, no process starts with any other version of the kernel."""
        self._refuse_another_version()
        self._version = self.ask(lambda service: service.version(), PLANNING_PATIENCE)

    @property
    def version(self) -> str:
        return self._version.digest if self._version else ""

    @property
    def isolated(self) -> bool:
        return self._server is not None

    def ask(
        self, request: "Callable[[Service], _Answer]", patience: float = 1.0, needs_device: bool = True
    ) -> _Answer:
        """Send the function to the worker, and wait `patience` times the timeout. Raises Failed."""
        if self._lost and needs_device:
            raise self._lost
        try:
            return self._answer_there(request, patience) if self._server else self._answer_here(request)
        except (UsageError, Unavailable, WorkerLost, HarnessFault):
            self._end_if_used_up()  # then any trouble is the kernel's
            self.close()
            raise

    def try_asking(self, request: "Callable[[Service], _Answer]", patience: float = 1.0) -> _Answer | None:
        """None if the worker is lost over it."""
        try:
            return self.ask(request, patience)
        except WorkerLost:
            return None

    def check(self, case: Case, repeat: bool, patience: float) -> Result:
        used = self._process is not None
        result = self.ask(lambda service: service.check(case, repeat), patience)
        # Only here, as a timing rightly holds memory from one request to the next.
        self._end_if_used_up(
            lambda: result.status == "pass" and self.ask(lambda service: service.leaks(case), patience)
        )
        if used and result.no_room:
            # Earlier calls may hold the device's memory, and would cost every later case its place.
            self.close()
            return self.check(case, repeat, patience)
        return result

    def discover(self) -> None:
        """Calls a function a few times, to learn what its plan must hold. Its cases will show any crash."""
        if found := self.try_asking(lambda service: service.discover()):
            self.opening = replace(self.opening, discovery=found)
            if self._version:
                self.pin_version()  # a call may add folders to sys.path, and import from them
            self.close()  # so that a fault of the very first call is still to come

    def _end_if_used_up(self, leaks_afresh: Callable[[], bool] = lambda: False) -> None:
        if (self._process or self._service) and (shortage := self._gauge.shortage()):
            self.close()
            if shortage.leaked or leaks_afresh():
                self.close()
                leak = Result("crash", shortage.reason, "state", symptom=Symptom.LEAK)
                raise self._for_good(leak) from None

    def _for_good(self, result: Result) -> WorkerLost:
        """In this process, there is no fresh worker to be had."""
        if self._server or self._lost:
            return self._lost or WorkerLost(result)
        reason = f"{result.reason}; with --no-isolate, nothing more can run on this device"
        self._lost = WorkerLost(replace(result, reason=reason))
        return self._lost

    def _answer_there(self, request: "Callable[[Service], _Answer]", patience: float) -> _Answer:
        assert self._server is not None
        patience *= 1 + self.opening.discovery.tunings / 2  # a case launches twice or more in any event
        try:
            if self._process is None:
                self._start(self._server)
            return cast(_Answer, self._exchange(request, self._timeout * patience))
        except (WorkerLost, Unavailable, OSError):
            if self._server.closed:
                raise Interrupted from None
            raise

    def _answer_here(self, request: "Callable[[Service], _Answer]") -> _Answer:
        from rope_bench._workers.service import Service

        # The kernel has its own folder and streams, as it would in its own process.
        with (
            contextlib.chdir(self._folder),
            contextlib.redirect_stdout(sys.stdout),
            contextlib.redirect_stderr(sys.stderr),
        ):
            try:
                if self._service is None:
                    self._service, self._gauge = Service(self.opening), Gauge(os.getpid())
                return self._service.answer(request)
            except WorkerLost as lost:
                raise self._for_good(lost.result) from None
            finally:
                with contextlib.suppress(FileNotFoundError):
                    self._folder = Path.cwd()

    def _refuse_another_version(self) -> None:
        if self._version and (file := self._version.changed_file()):
            raise Unavailable(f"its file {file.name} changed during the run")

    def _start(self, server: ForkServer) -> None:
        self._refuse_another_version()
        self._log = Log()
        try:
            self._process = pid, _ = server.spawn(self._log.entrance)
        finally:
            os.close(self._log.entrance)
        try:
            self._exchange(replace(self.opening, traced=TRACE.isEnabledFor(logging.DEBUG)), _OPENING_SECONDS)
        except WorkerLost as lost:
            raise Unavailable(f"it was lost while opening: {lost.result.reason}") from None
        except Exception:
            self.close()
            raise
        self._gauge = Gauge(pid)

    def _exchange(self, request: object, seconds: float) -> object:
        assert self._process is not None
        (pid, connection), deadline = self._process, time.monotonic() + seconds
        try:
            connection.send_bytes(cloudpickle.dumps(request))
            while not connection.poll(min(seconds, _WATCH_SECONDS)):
                # A process that the kernel has forked keeps the connection of a dead worker open.
                if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                    raise EOFError
                if time.monotonic() >= deadline:
                    self.close()
                    output = _quoted(self._log.last_lines(_LINES_OF_A_HANG))
                    reason = f"no answer within {seconds:.4g} s{output}"
                    raise WorkerLost(Result("timeout", reason, "unknown"))
            raised, value, trace = connection.recv()
        except (EOFError, ConnectionError, psutil.NoSuchProcess):
            raise WorkerLost(self._post_mortem()) from None
        for line in trace:
            TRACE.debug(line)
        if raised:
            raise value
        return value

    def _post_mortem(self) -> Result:
        code, line = self.close(), self._log.last_lines(1)
        if line.startswith(OVERRUN_MARK):
            return Result("crash", f"it touches memory {line.removeprefix(OVERRUN_MARK)}", "out-of-bounds")
        if code is None:
            ending = "ended, and so did the process that had started it"
        elif code < 0:
            ending = f"died of {_SIGNAL_NAMES.get(-code, f'signal {-code}')}"
        else:
            ending = f"exited with status {code}"
        return Result("crash", f"its process {ending}{_quoted(line)}", "unknown")

    def close(self) -> int | None:
        """Returns the process's exit code, as `ForkServer.reap` does."""
        if self._process is None or self._server is None:
            return None
        (pid, connection), self._process = self._process, None
        code = None if self._server.closed else self._server.reap(pid)
        connection.close()
        return code


@contextlib.contextmanager
def waiting_threads(count: int) -> Iterator[ThreadPoolExecutor]:
    """To wait on several workers. On Ctrl-C they end as those are killed, which joining would put off."""
    pool = ThreadPoolExecutor(count)
    try:
        yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _quoted(output: str) -> str:
    return f"; its last output: {output}" if output else ""
