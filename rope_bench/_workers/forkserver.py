"""A process that imports torch once and forks each worker, so that a fresh one takes milliseconds.

multiprocessing's own fork server would re-run a user's script that has no main guard.
"""

import contextlib
import gc
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection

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
    """The parent's end. When this process ends in any way, the server kills every worker and exits."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                # Unbuffered, so that what a kernel printed before it hung or crashed is in its log.
                [sys.executable, "-u", "-c", _BOOT, str(theirs.fileno()), *sys.path],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=_STEADY | os.environ,
                # Out of reach of the terminal's Ctrl-C, which the parent alone handles.
                start_new_session=True,
            )
        self._lock = threading.Lock()
        self.closed = self._answered = False

    def spawn(self, log: int) -> tuple[int, Connection]:
        """A new worker's pid and connection. Its output goes to the file descriptor `log`."""
        ours, theirs = socket.socketpair()
        with theirs:
            return self._ask(0, [theirs.fileno(), log]), Connection(ours.detach())

    def reap(self, pid: int) -> int:
        """Kill a worker and all that it started. Returns its exit code, negative for a signal."""
        return self._ask(pid, [])

    def _ask(self, number: int, descriptors: list[int]) -> int:
        with self._lock:
            socket.send_fds(self._socket, [_packed(number)], descriptors)
            if not (reply := self._socket.recv(8, socket.MSG_WAITALL)):
                raise ConnectionError("the process that starts workers has ended")
            self._answered = True
            return int.from_bytes(reply, signed=True)

    def close(self) -> None:
        self.closed = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        if not self._answered:
            self._process.terminate()  # it is still importing torch, and has no workers to end
        self._process.wait()
        self._socket.close()


@contextlib.contextmanager
def fork_server(isolate: bool = True, running: ForkServer | None = None) -> Iterator[ForkServer | None]:
    """A server for as long as the block lasts, unless one is running already or none is wanted."""
    if running or not isolate:
        yield running
    else:
        with contextlib.closing(ForkServer()) as server:
            yield server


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


def _end(pid: int) -> int:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
