import os
import shutil
import subprocess
import sys

import pytest
import torch

if not torch.cuda.is_available():
    # Before any test module imports Triton.
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(items):
    missing = {
        "gpu": None if torch.cuda.is_available() else "needs a CUDA GPU",
        "nvcc": None if shutil.which("nvcc") else "needs nvcc on the PATH",
    }
    for item in items:
        for marker, reason in missing.items():
            if reason and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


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
