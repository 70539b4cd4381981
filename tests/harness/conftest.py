import signal
import sys
import textwrap
from types import SimpleNamespace

import pytest

from rope_bench._cli import app

_PRELUDE = """
import ctypes, os, time
import torch
import rope_bench

def right(x, cos, sin):
    pairs = cos.shape[1]
    c, s = (table[: x.shape[1], None].float() for table in (cos, sin))
    u, v, rest = x[..., :pairs].float(), x[..., pairs : 2 * pairs].float(), x[..., 2 * pairs :]
    return torch.cat([(u * c - v * s).to(x.dtype), (u * s + v * c).to(x.dtype), rest], dim=-1)

def backwards_at_3(x, cos, sin):
    return right(x, cos, -sin if x.shape[1] == 3 else sin)

"""


@pytest.fixture
def cli(quick_start, monkeypatch, capsys):
    """`rope-bench ARGUMENTS` in this process. Workers have another folder, so kernels need full paths."""

    def call(*arguments):
        monkeypatch.setenv("COLUMNS", "200")
        monkeypatch.setattr(sys, "argv", ["rope-bench", *map(str, arguments)])
        handler = signal.getsignal(signal.SIGTERM)
        with pytest.raises(SystemExit) as ended:
            app.main()
        signal.signal(signal.SIGTERM, handler)
        return SimpleNamespace(status=ended.value.code, **capsys.readouterr()._asdict())

    return call


@pytest.fixture
def kernels(tmp_path):
    """Writes a file that has `right`, `backwards_at_3` and the given source, and returns its path."""

    def write(source="", name="kernels.py"):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(_PRELUDE + textwrap.dedent(source))
        return path

    return write


@pytest.fixture
def lengths(tmp_path):
    """Writes a suite of one case for each seq from 1 to `count`, and returns its path."""

    def write(count):
        (path := tmp_path / "lengths.toml").write_text(f"[[grid]]\nseq = {list(range(1, count + 1))}\n")
        return path

    return write
