import shutil
import sys
from pathlib import Path

import pytest
from torch.utils import cpp_extension

from rope_backends._building import built
from rope_bench import Unavailable

NINJA = shutil.which("ninja") or shutil.which("ninja", path=Path(sys.executable).parent)


@pytest.mark.skipif(not (NINJA and shutil.which("c++")), reason="needs ninja and a C++ compiler")
def test_a_failed_build_shows_the_error_and_no_command_line(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(tmp_path))  # this source needs no toolkit
    (source := tmp_path / "broken.cpp").write_text("int width = undeclared;")
    with pytest.raises(Unavailable) as raised:
        built("broken", 1, lambda tools, folder: tools.load("broken", [str(source)], build_directory=folder))
    heading, first, *_ = str(raised.value).splitlines()
    assert heading == "broken did not build:" and first.startswith(f"{source}:1:")
    assert "-isystem" not in str(raised.value)
