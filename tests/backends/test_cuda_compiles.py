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
SIZES = {"6__half": 2, "13__nv_bfloat16": 2, "f": 4, "d": 8}  # by mangled name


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


def assert_wait_before_any_load(ptx):
    """The kernel ahead may write anything until then."""
    bodies = re.findall(r"\.entry(.*?)^}", ptx, re.S | re.M)
    firsts = [re.search(r"griddepcontrol\.wait|ld\.global|cp\.async", body)[0] for body in bodies]
    assert set(firsts) == {"griddepcontrol.wait"}


def test_the_fused_kernels_store_whole_vectors_in_every_dtype_and_width(tmp_path):
    ptx = compiled("fused.cu", tmp_path)
    assert_wait_before_any_load(ptx)
    kernels = re.findall(r"\.entry _ZN4rope5fusedI(\w+?)Li(\d)E(.*?)^}", ptx, re.S | re.M)
    # Each can store fp8, where a vector has one byte for each element. Some join two narrow vectors.
    assert not re.search(r"ld\.global\.[usb]8", ptx)
    assert {(dtype, int(count), bytes_stored(body)) for dtype, count, body in kernels} == {
        (dtype, count, count * joined)
        for dtype in ("6__half", "13__nv_bfloat16", "f")
        for count in (2, 4, 8)
        for joined in (1, 2)
        if count * joined * SIZES[dtype] <= 16
    }


def test_the_lean_kernels_store_whole_vectors_and_ask_for_the_position_first(tmp_path):
    ptx = compiled("lean.cu", tmp_path)
    assert_wait_before_any_load(ptx)
    kernels = re.findall(r"\.entry _ZN4rope4leanI\w+?Li(\d)E\w+?StagesE(\d)E(.*?)^}", ptx, re.S | re.M)
    # Only the kernels for fp8, and for any stages, can store fp8.
    stores = {(int(count), int(stages), bytes_stored(body)) for count, stages, body in kernels}
    assert stores == {(4, 0, 8), (4, 1, 8), (4, 2, 4), (4, 3, 4), (8, 0, 16), (8, 1, 16)}
    assert {re.search(r"ld\.global\S*", body)[0] for *_, body in kernels} == {"ld.global.ca.s64"}
    assert {count for count, _, body in kernels if "evict_last" in body} == {"4", "8"}


def test_the_backward_kernels_wait_before_any_load_and_add_in_a_fixed_order(tmp_path):
    ptx = compiled("backward.cu", tmp_path)
    early = "".join(re.findall(r"\.entry _ZN4rope(?:8backward|13add_up).*?^}\n", ptx, re.S | re.M))
    assert_wait_before_any_load(early)
    assert ptx.count(".entry _ZN4rope16general_backward") == 4 and not re.search(r"\b(atom|red)\.", ptx)


def test_the_plain_kernels_store_whole_vectors(tmp_path):
    ptx = compiled("rope.cu", tmp_path)
    assert_wait_before_any_load(ptx)
    # Each fast kernel's name holds its dtype and how many elements it moves at a time.
    kernels = re.findall(r"\.entry _ZN4rope4fastI(\w+?)Li(\d)E(.*?)^}", ptx, re.DOTALL | re.MULTILINE)
    stores = {(dtype, int(count), bytes_stored(body)) for dtype, count, body in kernels}
    assert stores == {
        (dtype, width // size, width)
        for dtype, size in SIZES.items()
        for width in (2, 4, 8, 16)
        if width >= size
    }
    # Those for narrower vectors also have a form that moves 16 bytes at a time.
    staged = re.findall(r"\.entry _ZN4rope6stagedI(\w+?)Li(\d)E(.*?)^}", ptx, re.DOTALL | re.MULTILINE)
    assert {(dtype, int(count), bytes_stored(body)) for dtype, count, body in staged} == {
        (dtype, count, 16) for dtype, count, width in stores if width < 16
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
