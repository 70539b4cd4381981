import contextlib
import gc
import os
import shutil
import subprocess
import sys

import pytest
import torch

from rope_bench._workers.forkserver import ForkServer

_SHARES_THE_CORES = "PYTEST_XDIST_WORKER" in os.environ
if _SHARES_THE_CORES:
    # More threads, here or in a test's own processes, would spin on the cores of the other workers.
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
if not torch.cuda.is_available():
    # Before any test module imports Triton.
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    # What the test modules import lives for good, so the garbage collector need not scan it.
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: len(item.path.parts))  # this folder's own are slow, so they start first
    missing = {
        "gpu": None if torch.cuda.is_available() else "needs a CUDA GPU",
        "nvcc": None if shutil.which("nvcc") else "needs nvcc on the PATH",
    }
    for item in items:
        for marker, reason in missing.items():
            if reason and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True)
def _own_import_path(monkeypatch):
    """Loading a user's file adds its folder, which a fork server that starts later would inherit."""
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(scope="session")
def shared_server():
    with contextlib.closing(ForkServer()) as server:
        yield server


@pytest.fixture
def quick_start(shared_server, monkeypatch, tmp_path):
    """Runs in the test's folder that share one fork server, and so import torch once."""
    for module in ("_runs.run", "_cli.running", "_cli.listing", "_audit.running"):
        monkeypatch.setattr(
            f"rope_bench.{module}.fork_server", lambda *_: contextlib.nullcontext(shared_server)
        )
    if _SHARES_THE_CORES:
        # A second worker would find no free core, and import and compile all that the first does.
        monkeypatch.setattr("rope_bench._runs.request._MOST_DEFAULT_JOBS", 1)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(tmp_path):
    """Runs `rope-bench ARGUMENTS` in the test's own folder."""

    def run(*arguments):
        words = [sys.executable, "-m", "rope_bench", *map(str, arguments)]
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        environment["COLUMNS"] = "200"
        return subprocess.run(
            words, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600
        )

    return run
