import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import rope_bench

ROOT = Path(__file__).parents[1]
PACKAGES = [
    ROOT / folder
    for folder in ("reference/rope_reference", "suites/rope_suites", "rope_bench", "backends/rope_backends")
]


def test_the_wheel_holds_every_file_and_runs_away_from_the_checkout(tmp_path):
    def run(*words, **options):
        done = subprocess.run(list(map(str, words)), cwd=tmp_path, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        names = set(wheel.namelist())
    sources = [
        (p, package) for package in PACKAGES for p in package.rglob("*.*") if "__pycache__" not in p.parts
    ]
    assert {str(path.relative_to(package.parent)) for path, package in sources} <= names
    assert any(name.endswith("licenses/LICENSE") for name in names)

    # PYTHONPATH comes before the editable install of the checkout.
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    where = run(
        sys.executable,
        "-c",
        "import rope_bench, rope_suites; print(rope_bench.__file__, rope_suites.__file__)",
        env=environment,
    )
    assert all(path.startswith(str(tmp_path)) for path in where.split())
    command = sys.executable, "-m", "rope_bench"
    shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)
    kernels = "opencl", "torch_kernel.py:rope", "c_kernel.c:my_rope", "fused_kernel.py:fused"
    flags = [
        *(f"--backend={kernel}" for kernel in kernels),
        "--shard",
        "1/4",
        "--html",
        "r.html",
        "--out",
        "r",
    ]
    environment["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    assert "PASSED" in run(*command, "verify", "-s", "smoke", *flags, env=environment)
    rows = rope_bench.load_results(tmp_path / "r", partial=True)
    assert set(rows.query("status == 'pass'").backend) == set(kernels)
    assert "of copy speed" in run(
        *command, "perf", "-b", "torch", "--case", "seq=8", "--seconds", "0.01", env=environment
    )


def test_imports_keep_to_their_layers():
    done = subprocess.run(
        [Path(sys.executable).with_name("lint-imports")], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0 and " 0 broken" in done.stdout, done.stdout
