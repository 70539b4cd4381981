import ast
import graphlib
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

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
    assert "PASSED" in run(
        *command,
        "verify",
        "-b",
        "opencl",
        "-s",
        "smoke",
        "--shard",
        "1/8",
        "--html",
        "r.html",
        env=environment,
    )
    assert "GB/s" in run(
        *command, "perf", "-b", "torch", "--case", "seq=8", "--seconds", "0.01", env=environment
    )


def test_imports_run_one_way():
    for place, package in enumerate(PACKAGES):
        later = {other.name for other in PACKAGES[place + 1 :]}
        for path in package.rglob("*.py"):
            nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
            modules = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
            modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
            assert not later & {module.partition(".")[0] for module in modules}, path


def test_the_harness_has_no_cycle_of_subpackages():
    harness, uses = next(package for package in PACKAGES if package.name == "rope_bench"), {}
    for path in harness.glob("_[a-z]*/*.py"):
        found = re.findall(r"^ *from rope_bench\.(_\w+)", path.read_text(encoding="utf-8"), re.MULTILINE)
        uses.setdefault(path.parent.name, set()).update(set(found) - {path.parent.name})
    order = list(graphlib.TopologicalSorter(uses).static_order())
    assert order.index("_cases") < order.index("_checks") < order.index("_runs") < order.index("_cli")
