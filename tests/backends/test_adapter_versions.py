"""An adapter refuses a library older than those that it was tested with."""

import importlib
import pkgutil
import re
from pathlib import Path

import pytest

import rope_bench
from rope_backends import _adapters
from rope_backends._adapters import _versions

ROOT = Path(__file__).parents[2]
RANGE = _versions.Tested("library", "1.9.0", "1.12.0")


@pytest.mark.parametrize("version", ["1.9", "1.9.0a0+git1234", "1.10.0.dev3", "1.12.0.post2"])
def test_a_tested_release_is_admitted_however_it_was_built(version):
    assert RANGE.admit(version) == f"library {version}"


def test_a_newer_release_runs_and_is_marked():
    assert RANGE.admit("2.0") == "library 2.0 (tested up to 1.12.0)"


@pytest.mark.parametrize("version", ["1.8.9", "unknown"])
def test_any_other_is_unavailable(version):
    with pytest.raises(rope_bench.Unavailable, match=rf"{version}.* tested with 1\.9\.0 to 1\.12\.0"):
        RANGE.admit(version)


@pytest.mark.parametrize(
    ("backend", "module", "version"),
    [
        ("transformers", "transformers", "4.57.6"),
        ("onnxruntime", "onnxruntime", "1.22.1"),
        ("flash-attn", "flash_attn", "1.0.9"),
        ("liger", "liger_kernel", "0.7.0"),
    ],
)
def test_an_old_library_is_not_blamed(command, tmp_path, backend, module, version):
    # `python -m` looks in the working folder first.
    (tmp_path / f"{module}.py").write_text(f"__version__ = {version!r}")
    (folder := tmp_path / f"{module}-{version}.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Name: {module}\nVersion: {version}\n")
    done = command("verify", "-b", backend, "-s", "smoke")
    assert done.returncode == 3 and f"{version} is too old" in done.stdout


def test_the_manual_and_the_floor_state_the_adapters_versions():
    names = [f"{_adapters.__name__}.{module.name}" for module in pkgutil.iter_modules(_adapters.__path__)]
    ranges = [module.TESTED for module in map(importlib.import_module, names) if hasattr(module, "TESTED")]
    manual = (ROOT / "docs" / "adapters.md").read_text(encoding="utf-8")
    assert [tested for tested in ranges if "| {} | {} | {} |".format(*tested) not in manual] == []
    pins = re.findall(r"^(.+)==(.+)$", (ROOT / "constraints-floor.txt").read_text(), re.MULTILINE)
    assert pins and set(pins) <= {tested[:2] for tested in ranges}


def test_ligers_label_means_one_kernel(command, monkeypatch):
    monkeypatch.setenv("LIGER_KERNEL_IMPL_ROPE", "nvidia-cutedsl")  # would steer liger_rotary_pos_emb
    done = command(
        "verify", "-b", "liger", "-b", "liger:absent", "--details", "--case", "k_heads=1 inplace=true"
    )
    printed = " ".join(done.stdout.split())
    assert done.returncode == 3 and "No 'absent' implementation" in printed
    assert ", nvidia-triton" in printed and "1 of 1" in printed
