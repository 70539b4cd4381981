"""A pass holds with no option: the plan reaches a kernel's own paths, and it is run as it really is."""

import pytest
import torch

import rope_bench
from rope_bench._bindings.loading import load_backend
from rope_bench._bindings.source import native_source, python_source
from rope_bench._bindings.spec import parse_specs
from rope_bench._cases.case import element_count
from rope_bench._cases.planning import plan
from rope_bench._cases.suite import load_suite
from rope_bench._checks.subject import open_subject

BY_POSITION = """
    def placed(x, cos, sin, positions):
        p = cos.shape[1]
        c, s = cos[positions][:, :, None].float(), sin[positions][:, :, None].float()
        u, v = x[..., :p].float(), x[..., p : 2 * p].float()
        return torch.cat([(u * c - v * s).to(x.dtype), (u * s + v * c).to(x.dtype), x[..., 2 * p :]], -1)
"""


def cases_of(path, name, suite="special-paths"):
    subject = open_subject(load_backend(*parse_specs([f"{path}:{name}"])), "cpu", None, None)
    return [planned.case for planned in plan(load_suite(suite).grids, subject.scope)]


@pytest.mark.parametrize(
    ("condition", "holds"),
    [
        (
            "x.dtype == torch.float16 and x.shape[3] == 88 and x.shape[1] > 700",
            lambda c: c.dtype == "float16" and c.head_dim == 88 and c.seq > 700,
        ),
        (
            "x.shape[2] == 71 and x.shape[0] >= 48 and positions.max() > 20_000",
            lambda c: c.heads == 71 and c.batch >= 48 and c.max_position > 20_000,
        ),
        (
            "x.numel() > 1 << 21 and not x.is_contiguous() and x.shape[2] == 9",
            lambda c: c.batch * c.seq * 9 * c.head_dim > 2**21 and c.layout != "contiguous" and c.heads == 9,
        ),
    ],
)
def test_the_source_steers_the_plan_to_its_path(kernels, condition, holds):
    path = kernels(f"{BY_POSITION}\n    def rope(x, cos, sin, positions):\n        return {condition}")
    cases = cases_of(path, "rope")
    assert any(map(holds, cases)) and not any(map(holds, cases_of(path, "placed")))
    assert sum(map(element_count, cases)) < 400_000_000


def test_the_same_source_gives_the_same_cases_wherever_it_lies(kernels):
    source = "PID = os.getpid()\ndef rope(x, cos, sin):\n    return x.shape[1] % 48 or PID"
    first, second = (cases_of(kernels(source, name), "rope") for name in ("a.py", "other/b.py"))
    assert first == second and any(case.seq == 49 for case in first)


TILE = 3 << 5
LIMIT = 24 * TILE


def _helper(x):
    return x % TILE


def _unreached(x):
    return x + 12345


def test_constants_come_from_all_that_a_kernel_reaches_and_from_nothing_else():
    def made_for(limit):
        return lambda x, block=40: _helper(x) > limit

    assert set(python_source(made_for(777)).constants) >= {96, 40, 777}
    assert 12345 not in python_source(made_for(777)).constants


def test_constants_that_are_computed_or_lie_behind_an_operator():
    assert 2304 in python_source(lambda x: x > LIMIT).constants
    assert 12345 in python_source(lambda x: torch.ops.mine.rope(x)).constants


HIDING = """
    import contextlib, functools
    from collections import OrderedDict
    from decorating import checked

    TILE = 111
    COMPUTED = 7 * TILE

    def long(x):
        return x.shape[1] > 777

    class Long(torch.nn.Module):
        def forward(self, x):
            return x.shape[1] > 777

    class Outer(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            return self.inner(x)

    class Limited:
        limit = property(lambda self: 777)

    def late(x):
        from late_parts import is_long
        return is_long(x)

    def late_and_dotted(x):
        import late_parts.limits
        return x.shape[1] > late_parts.limits.LIMIT
"""
BESIDE = {
    "decorating.py": "import functools\nchecked = lambda f: functools.wraps(f)(lambda *given: f(*given))",
    "late_parts/__init__.py": "from .checks import is_long",
    "late_parts/checks.py": "from .limits import LIMIT\ndef is_long(x): return x.shape[1] > LIMIT",
    "late_parts/limits.py": "TILE = 111\nLIMIT = 7 * TILE\nraise RuntimeError('it must not be run')",
    "early_limits.py": "MOST = 777",
}


@pytest.fixture
def source_behind(kernels, tmp_path):
    def read(hidden, more=HIDING):
        for name, text in BESIDE.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        path = kernels(f"{more}\n    hidden = {hidden}\n    def rope(x, cos, sin):\n        return hidden(x)")
        return load_backend(*parse_specs([f"{path}:rope"])).source

    return read


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    ("hidden", "compiled"),
    [
        ("torch.compile(long)", True),
        ("torch.compile(Long())", True),
        ("torch.compile(Outer(Long()))", True),
        ("Long(); hidden.compile()", True),
        ("torch.jit.script(long)", True),
        ("torch.jit.script(Outer(Long()))", True),
        ("functools.lru_cache(long)", False),
        ("torch.no_grad()(functools.cache(checked(long)))", False),
        ("contextlib.ContextDecorator()(long)", False),
        ("checked(lambda x: x.shape[1] > COMPUTED)", False),
        ("Limited()", False),
        ("Outer(Long())", False),
        ("Outer(torch.nn.Sequential(Long()))", False),
        ("Outer(torch.nn.ModuleDict({'a': torch.nn.ModuleList([Long()])}))", False),
        ("OrderedDict(a=long)", False),
        ("late", False),
        ("late_and_dotted", False),
    ],
)
def test_a_constant_is_found_behind_a_wrapper_or_an_import(source_behind, hidden, compiled):
    source = source_behind(hidden)
    assert 777 in source.constants
    assert bool(source.lines) != compiled, "compiled lines never run in Python, and are no gap"


def test_a_constant_that_another_module_defines_is_found(source_behind):
    assert 777 in source_behind("lambda x: x.shape[1] > MOST", "    from early_limits import MOST").constants


def test_a_decorator_from_another_file_does_not_stand_for_the_kernel(source_behind):
    source = source_behind("long", f"{HIDING}\n    import decorating")
    kernel = source.globals["hidden"].__globals__
    assert python_source(kernel["checked"](kernel["rope"])).file == source.file


def test_a_kernels_when_is_no_part_of_its_source():
    kernel = rope_bench.kernel(when=lambda case: case.seq < 555)(lambda x, cos, sin: x.shape[1] > 444)
    assert set(python_source(kernel).constants) == {444}


def test_a_constant_in_tritons_heuristics_is_found():
    triton = pytest.importorskip("triton")

    def is_long(given):
        return given["seq"] > 777

    tuned = triton.autotune([triton.Config({})], key=[])
    source = python_source(tuned(triton.heuristics({"LONG": is_long})(triton.jit(_helper))))
    assert 777 in source.constants and set(source.device_lines) == {_helper.__code__.co_firstlineno + 1}


class _Module:
    def __init__(self):
        self._build()

    def _build(self):
        self.table = None

    def _turn(self, x):
        return -x

    def __call__(self, x):
        return self._turn(x)


def test_the_lines_of_a_call_leave_out_those_that_set_it_up():
    due = {method.__code__.co_firstlineno + 1 for method in (_Module._turn, _Module.__call__)}
    assert set(python_source(_Module()).lines) == due


def test_constants_of_c_and_its_headers(tmp_path):
    (tmp_path / "tile.h").write_text("#define TILE (1 << 7)  // not 999\n")
    code = 'if (seq_len > 0x200u && x->shape[3] == 72) puts("55"); /* 66 */ float f = 12.5;'
    (tmp_path / "rope.c").write_text(f'#include "tile.h"\n{code}')
    constants = native_source(tmp_path / "rope.c").constants
    assert set(constants) == {72, 128, 512}
    assert ("seq", "past") in constants[512] and ("head_dim", "at") in constants[72]


def test_lines_that_never_ran_are_listed_and_shards_add_up(cli, kernels, lengths):
    source = """
        def rope(x, cos, sin):
            if x.shape[1] == 1:
                x = x.clone()
            if x.dtype == torch.int8:
                x = x.float()
                raise TypeError(
                    "no such dtype"
                )
            return right(x, cos, sin)
    """
    path, suite = kernels(source), lengths(2)
    line = path.read_text().splitlines().index("        x = x.float()") + 1
    for shard in (1, 2):
        ran = cli(
            "verify", "-b", f"{path}:rope", "-s", suite, "--shard", f"{shard}/2", "--out", f"{shard}.jsonl"
        )
    assert f"lines {line - 2} and {line} to" in ran.out
    assert f"lines {line} to {line + 1} of kernels.py" in cli("report", "1.jsonl", "2.jsonl").out


def test_a_kernel_meets_every_mode_of_grad_on_several_threads(kernels, quick_start, tmp_path):
    source = f"""
        def rope(x, cos, sin):
            with open({str(tmp_path / "seen")!r}, "a") as seen:
                modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
                print(*modes, torch.get_num_threads(), file=seen)
            return right(x, cos, sin)
    """
    assert set(rope_bench.verify(f"{kernels(source)}:rope", suite="smoke", device="cpu").status) == {"pass"}
    assert set((tmp_path / "seen").read_text().splitlines()) == {
        "True False 3",
        "False False 3",
        "False True 3",
    }


def test_each_autotune_config_is_judged_and_named(cli):
    pytest.importorskip("triton")
    ran = cli("verify", "-b", "fault:second-config-drops-heads", "--case", "heads=6 seq=2")
    assert ran.status == 1 and "under its autotune config HEADS=4" in ran.out and "tuning=2" in ran.out
    assert cli("verify", "-b", "fault:second-config-drops-heads", "--case", "heads=6 tuning=1").status == 0


def test_a_decoding_loop_is_judged_at_every_step(cli):
    case = "batch=1 seq=1 source=position-table positions=offset max_position=100"
    assert cli("verify", "-b", "fault:counts-its-own-steps", "--case", case).status == 0
    ran = cli("verify", "-b", "fault:counts-its-own-steps", "--case", f"{case} calls=decoding")
    assert ran.status == 1 and "at step 33 of a decoding loop" in ran.out
