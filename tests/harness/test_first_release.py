"""What was written for the first release gets the cases and the data that it got then."""

import hashlib
from pathlib import Path

import pytest

import rope_bench
from rope_bench._cases.case import AXES, case_id
from rope_bench._cases.planning import plan
from rope_bench._cases.suite import builtin_suites, load_suite
from rope_bench._checks.subject import open_subject

STANDARD = Path(__file__).parents[1] / "fixtures" / "format-1-standard.toml"
# The values of each axis then; None where they are numbers or free text.
KNOWN = {
    **dict.fromkeys(("batch", "seq", "heads", "k_heads", "head_dim", "rotary_dim", "rotary_start")),
    **dict.fromkeys(("spare_rows", "max_position", "base", "scaling_parameters", "sections")),
    **dict.fromkeys(("conjugate", "backward", "inplace")),
    **dict.fromkeys(("pairing", "output_pairing"), "half adjacent"),
    "dtype": "float32 bfloat16 float16 float64",
    "layout": "contiguous heads-first packed-qkv padded strided misaligned expanded "
    "sparse-batch sparse-seq sparse-heads",
    "out_layout": "same contiguous",
    "source": "table position-table batch-table angles one-row head-table full-table",
    "table_dtype": "same float32",
    "positions": "sequence scattered offset shared packed boundary negative upper",
    "scaling": "none linear dynamic yarn longrope llama3 proportional axial",
    "data": "normal asymmetric tiny huge cancelling nonfinite",
    "context": "plain autocast tf32 busy-stream",
    "calls": "once longer shorter other-base other-positions other-dtype other-width",
}


class TakesAll:
    def open(self, device):
        return rope_bench.Profile(tensors="cpu")

    def why_unsupported(self, case):
        return None

    def prepare(self, job):
        """Its reason is a hash of its inputs. Sines are left out: their last bit is the platform's."""
        tensors = [job.positions, job.pair_axis, *([] if job.case.data == "cancelling" else [job.q, job.k])]
        content = [(x.stride(), x.double().numpy().tobytes()) for x in tensors]
        raise rope_bench.Unsupported(digest(content))


@rope_bench.kernel(backward=True)
def function(q, k, cos, sin, positions, interleaved):
    raise rope_bench.Unsupported


def digest(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def cases(backend, suite):
    scope = open_subject(backend, "cpu", None, None).scope
    return [planned.case for planned in plan(load_suite(str(suite)).grids, scope) if not planned.unsupported]


def test_whatever_is_new_belongs_to_a_feature():
    for name, axis in AXES.items():
        if name not in KNOWN:
            assert axis.feature or set(axis.features) == set(axis.choices) - {axis.default}, name
        elif KNOWN[name]:
            assert all(axis.feature_of(value) for value in set(axis.choices) - set(KNOWN[name].split())), name


@pytest.mark.parametrize("suite", sorted(set(builtin_suites()) - {"full"}))
def test_a_backend_that_accepts_no_feature_gets_nothing_new(suite):
    for case in cases(TakesAll(), suite):
        for name, axis in AXES.items():
            value = getattr(case, name)
            assert value == axis.default or (
                name in KNOWN and (not KNOWN[name] or value in KNOWN[name].split())
            )


def test_an_old_suite_draws_the_same_cases():
    from rope_backends._torch import TorchBackend

    backends = TakesAll(), TorchBackend(), rope_bench.as_backend(function)
    drawn = [[case_id(case) for case in cases(backend, STANDARD)] for backend in backends]
    assert [(len(ids), digest(ids)) for ids in drawn] == [
        (1465, "4bf230faf241"),
        (1465, "4bf230faf241"),
        (869, "a417534b882a"),
    ]


def test_an_old_case_has_the_same_data():
    rows = rope_bench.verify(TakesAll(), "torch", suite=STANDARD, shard="1/5", isolate=False, device="cpu")
    assert digest(rows[rows.backend == "TakesAll"].reason.tolist()) == "029e3fcc7105"


def test_the_public_names_remain():
    names = "Backend Case Job Profile Unavailable Unsupported UsageError __version__ as_tests kernel"
    assert {*names.split(), "load_results", "perf", "verify"} <= set(rope_bench.__all__)
    assert all(getattr(rope_bench, name) for name in rope_bench.__all__)
    attributes = "case q k q_out k_out cos sin positions pair_axis inv_freq magnitude constant"
    assert set(attributes.split()) <= set(dir(rope_bench.Job))
