"""The CUDA sources build with no GPU."""

import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch

import rope_backends

pytestmark = pytest.mark.nvcc
FOLDER = Path(rope_backends.__file__).parent / "cuda"


def nvcc(*arguments):
    done = subprocess.run([shutil.which("nvcc"), *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def bytes_stored(ptx):
    """By the narrowest store."""
    return min(
        int(n or 1) * int(bits) // 8 for n, bits in re.findall(r"st\.global(?:\.v(\d))?\.\w(\d+)", ptx)
    )


def compiled(name, folder):
    """Its PTX, which the assembler has accepted."""
    flags = "-std=c++17", "-arch=sm_90", "-Werror=all-warnings", "-cubin", "-Xptxas=-O0", "-keep"
    nvcc(*flags, "-keep-dir", folder, "-o", folder / "out", FOLDER / name)
    return (folder / name).with_suffix(".ptx").read_text()


@pytest.mark.parametrize("name", ["general.cu", "elementwise.cu"])
def test_the_kernels_for_any_layout_compile_in_every_dtype(name, tmp_path):
    assert compiled(name, tmp_path).count(".entry") == 4


def test_the_fused_kernels_store_whole_vectors_and_wait_before_they_release(tmp_path):
    found = re.findall(
        r"\.entry _ZN4rope5fusedI\w+?Li(\d)E\w+?Lj(\d+)E(.*?)^}", compiled("fused.cu", tmp_path), re.S | re.M
    )
    has_fp8 = 8
    assert {(int(count), bool(int(has) & has_fp8), bytes_stored(body)) for count, has, body in found} == {
        (count, fp8, count * (2 - fp8)) for count in (4, 8) for fp8 in (False, True)
    }
    assert all(
        0 < body.index("griddepcontrol.wait") < body.index("griddepcontrol.launch") for *_, body in found
    )


def test_the_plain_kernels_store_whole_vectors(tmp_path):
    ptx = compiled("rope.cu", tmp_path)
    # Each fast kernel's name holds its dtype and how many elements it moves at a time.
    kernels = re.findall(r"\.entry _ZN4rope4fastI(\w+?)Li(\d)E(.*?)^}", ptx, re.DOTALL | re.MULTILINE)
    stores = {(dtype, int(count), bytes_stored(body)) for dtype, count, body in kernels}
    sizes = {"6__half": 2, "13__nv_bfloat16": 2, "f": 4, "d": 8}
    assert stores == {
        (dtype, width // size, width)
        for dtype, size in sizes.items()
        for width in (2, 4, 8, 16)
        if width >= size
    }


def test_the_binding_compiles_against_this_torch(tmp_path):
    includes = [Path(torch.__file__).parent / "include", sysconfig.get_paths()["include"]]
    # A CPU build of torch has the CUDA headers, but not the one that its CUDA build generates.
    macros = ["-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE", "-DTORCH_EXTENSION_NAME=check"]
    nvcc(
        "-std=c++20",
        *macros,
        *(f"-I{path}" for path in includes),
        "-c",
        "-o",
        tmp_path / "binding.o",
        FOLDER / "binding.cpp",
    )
    assert b"PyInit_check" in (tmp_path / "binding.o").read_bytes()
