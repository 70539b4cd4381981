"""The CUDA sources build with no GPU."""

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


def test_the_kernels_compile_for_sm_90_with_16_byte_accesses_and_no_torch_header(tmp_path):
    for name in ("rope.cu", "elementwise.cu"):
        nvcc(
            "-std=c++17",
            "-arch=sm_90",
            "-Werror=all-warnings",
            "-cubin",
            "-keep",
            "-keep-dir",
            tmp_path,
            "-o",
            tmp_path / "out",
            FOLDER / name,
        )
    ptx = (tmp_path / "rope.ptx").read_text()
    assert "st.global.v4.u32" in ptx and "st.global.cs.v4.u32" in ptx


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
