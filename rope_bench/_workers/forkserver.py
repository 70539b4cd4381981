"""A process that imports torch once and forks each worker, so that a fresh one takes milliseconds.

multiprocessing's own fork server would re-run a user's script that has no main guard.
"""

import atexit
import contextlib
import gc
import importlib
import os
import signal
import socket
import subprocess
import sys
import threading
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from rope_bench._errors import Unavailable, UsageError

_BOOT = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from rope_bench._workers.forkserver import serve; serve(int(sys.argv[1]))"
)
_STEADY = {
    # An idle worker's OpenMP threads would spin for milliseconds on the cores of the one being timed.
    "GOMP_SPINCOUNT": "10000",
    # glibc keeps freed memory, as a GPU's allocator does, so that page faults do not swamp a CPU's timings.
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "MALLOC_TRIM_THRESHOLD_": str(2**31),
}


class ForkServer:
    """The parent's end. When this process ends in any way, the server kills every worker and exits.

    A server that is killed, as when memory runs short, is replaced. Its workers carry on.
    """

    def __init__(self) -> None:
        self._lock, self.closed = threading.Lock(), False
        self._folder, self._workers, self._orphans = Path.cwd(), set[int](), set[int]()
        self.surroundings = _surroundings()
        self._start()

    def _start(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                # Unbuffered, so that what a kernel printed before it hung or crashed is in its log.
                [sys.executable, "-u", "-c", _BOOT, str(theirs.fileno()), *sys.path],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                cwd=self._folder,
                env=_STEADY | os.environ,
                # Out of reach of the terminal's Ctrl-C, which the parent alone handles.
                start_new_session=True,
            )
        self._answered = False

    def spawn(self, log: int) -> tuple[int, Connection]:
        """A new worker's pid and connection. Its output goes to the file descriptor `log`."""
        ours, theirs = socket.socketpair()
        with ours, theirs, self._lock:
            if (pid := self._ask(0, [theirs.fileno(), log])) is None and not self.closed:
                self._replace()
                pid = self._ask(0, [theirs.fileno(), log])
            if pid is None:
                raise Unavailable(f"no worker can start: {self._ending()}")
            self._workers.add(pid)
            return pid, Connection(ours.detach())

    def reap(self, pid: int) -> int | None:
        """Kill a worker and all that it started. Returns its exit code if known, negative for a signal."""
        with self._lock:
            code = None
            if pid in self._workers and (code := self._ask(pid, [])) is None and not self.closed:
                self._replace()
            if code is None:
                _kill(pid)
            self._workers.discard(pid)
            self._orphans.discard(pid)
            return code

    def _ask(self, number: int, descriptors: list[int]) -> int | None:
        with contextlib.suppress(OSError):
            socket.send_fds(self._socket, [_packed(number)], descriptors)
            if reply := self._socket.recv(8, socket.MSG_WAITALL):
                self._answered = True
                return int.from_bytes(reply, signed=True)
        return None

    def _replace(self) -> None:
        self._socket.close()
        warnings.warn(f"{self._ending()}, so another takes its place", stacklevel=1)
        self._orphans |= self._workers
        self._workers.clear()
        self._start()

    def _ending(self) -> str:
        code = self._process.wait()
        how = f"was killed by signal {-code}" if code < 0 else f"ended with status {code}"
        return f"the process that starts workers {how}"

    def close(self) -> None:
        self.closed = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        if not self._answered:
            self._process.terminate()  # it is still importing torch, and has no workers to end
        for pid in self._orphans | (self._workers if self._process.wait() else set()):
            _kill(pid)
        self._socket.close()


def _surroundings() -> object:
    """What a server takes from this process when it starts, and hands on to its workers."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    return Path.cwd(), Path().stat().st_ino, [*sys.path], dict(os.environ), cores


# The last run's server waits here for the next run, which then need not import torch.
_idle: list[ForkServer] = []
os.register_at_fork(after_in_child=_idle.clear)


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()


@contextlib.contextmanager
def fork_server(isolate: bool = True, running: ForkServer | None = None) -> Iterator[ForkServer | None]:
    """A server for this block alone, unless one is running already or none is wanted."""
    if running or not isolate:
        yield running
        return
    try:
        server = _idle.pop()
    except IndexError:
        server = ForkServer()
    if server.surroundings != _surroundings():
        server.close()
        server = ForkServer()
    try:
        yield server
    except UsageError:
        _keep(server)  # in a loop that writes kernels, a syntax error is no rare thing
        raise
    except BaseException:
        server.close()  # which ends its workers
        raise
    _keep(server)


def _keep(server: ForkServer) -> None:
    _close_idle()
    _idle.append(server)


def _packed(number: int) -> bytes:
    return number.to_bytes(8, signed=True)


def serve(descriptor: int) -> None:
    # What torch imports lives for good. Collections would scan it again and again, in every worker too.
    gc.disable()
    from rope_bench._workers.service import prepare_for_workers, serve_requests

    prepare_for_workers()
    gc.freeze()
    gc.enable()
    parent, workers = socket.socket(fileno=descriptor), set[int]()
    with contextlib.suppress(OSError):
        while (request := socket.recv_fds(parent, 8, 2))[0]:
            if pid := int.from_bytes(request[0]):
                workers.remove(pid)
                parent.sendall(_packed(_end(pid)))
                continue
            connection, log = request[1]
            if (pid := os.fork()) == 0:
                try:
                    parent.close()
                    os.setpgid(0, 0)
                    os.dup2(log, 1)
                    os.dup2(log, 2)
                    os.set_inheritable(connection, False)
                    importlib.invalidate_caches()  # a kernel's file may be newer than this server
                    serve_requests(Connection(connection))
                finally:
                    os._exit(1)
            workers.add(pid)
            os.setpgid(pid, pid)
            os.close(connection)
            os.close(log)
            parent.sendall(_packed(pid))
    for pid in workers:
        _end(pid)
    os._exit(0)


def _kill(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def _end(pid: int) -> int:
    _kill(pid)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
