"""`inspect` and `inspect_model`: right ports pass, wrong ones get their cause, and bad input is refused."""

import gzip
import json
import os
import re
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from transformers import LlamaConfig

import rope_bench
from rope_bench import Unavailable, UsageError
from rope_bench._cases.models import layer_case
from rope_bench._cases.scaling import frequencies, pair_axis
from rope_bench._cases.selection import select
from rope_bench._cli.app import main
from rope_bench._recordings.dump import Dump, Reader
from rope_reference import Rope
from rope_reference._model_config import read_model

from . import live_models, ported_dumps
from .ported_dumps import BF16, F16, F32, L3, PLAIN, dump

# The dtypes take turns, and half of the models are left out, unless ROPE_BENCH_ALL_RECORDINGS is set.
DTYPES = (BF16, F32, F16)
EVERY = bool(os.environ.get("ROPE_BENCH_ALL_RECORDINGS"))


def in_turns(names, step=1):
    names = list(names)[:: 1 if EVERY else step]
    turns = ((name, DTYPES if EVERY else [DTYPES[number % 3]]) for number, name in enumerate(names))
    return [pytest.param(name, dtype, id=f"{name} {dtype}") for name, own in turns for dtype in own]


def inspected(given, **changes):
    [row] = rope_bench.inspect(**given | changes).itertuples()
    return row


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """The command in this process, which has torch already."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("warnings.showwarning", None)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["rope-bench", *shlex.split(line)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, " ".join("".join(capsys.readouterr()).split())

    return run


@pytest.mark.parametrize(("name", "dtype"), in_turns(ported_dumps.RIGHT))
def test_a_right_port_passes(name, dtype):
    assert inspected(ported_dumps.RIGHT[name](dtype)).status == "pass"


@pytest.mark.parametrize(("name", "dtype"), in_turns(ported_dumps.WRONG))
def test_a_wrong_port_gets_its_cause(name, dtype):
    make, cause, words = ported_dumps.WRONG[name]
    row = inspected(make(dtype))
    assert (row.status, row.cause) == ("fail", cause) and words in row.reason


@pytest.mark.parametrize(
    ("options", "contract"),
    [
        ({"dtype": BF16}, "arithmetic=native angles=exact"),
        ({"dtype": BF16, "work": F32}, "arithmetic=wide angles=exact"),
        ({"first": 90000}, "angles=float32"),
    ],
)
def test_the_tightest_contract_is_named(options, contract):
    assert inspected(dump(PLAIN, **options)).contract == contract


def test_narrow_tables_pass_only_beside_narrow_activations():
    given = dump(PLAIN, work=BF16)
    assert inspected(given).cause == "arithmetic-precision"
    x = given["before"].to(BF16).float()
    row = inspected(given, before=x, after=ported_dumps.ported(x, torch.arange(48)[None], PLAIN, work=BF16))
    assert (row.status, row.dtype) == ("pass", "bfloat16")


def test_round_inputs_do_not_loosen_a_float32_dump():
    ones, slightly = torch.ones(1, 8, 4, 64), ported_dumps.config(10050.0)
    after = ported_dumps.ported(ones, torch.arange(8)[None], slightly)
    assert inspected({"before": ones, "after": after, "model": PLAIN}).cause == "frequency"


def test_a_failing_row_holds_what_was_measured():
    row = inspected(
        dump(PLAIN, ported_dumps.config(5e4, width=32), pairing="adjacent", start=32, magnitude=1.25)
    )
    assert (row.pairing, row.rotary_start, row.rotary_dim, row.base, row.magnitude) == (
        "adjacent",
        32,
        32,
        5e4,
        1.25,
    )


def test_the_first_wrong_token_is_exact():
    row = inspected(dump(PLAIN, seq=900, first=100, used=lambda p: p + (p >= 777)))
    assert (row.cause, row.first_wrong_token, row.first_wrong_position, row.wrong_tokens) == (
        "position",
        677,
        777,
        223,
    )


@pytest.mark.parametrize(
    ("name", "dtype"),
    in_turns(["llama3, long", "yarn", "linear", "one step", "partial, adjacent", "trailing"]),
)
def test_with_no_model_the_keys_give_the_rope_back(name, dtype):
    given = ported_dumps.RIGHT[name](dtype)
    row = inspected(given, model=None)
    assert row.status == "pass" and row.base == given["model"]["rope_theta"]
    assert Rope.from_transformers(json.loads(row.config)) == Rope.from_transformers(given["model"])


def test_a_config_may_hold_numpys_numbers():
    given = ported_dumps.RIGHT["longrope, long"](F32)
    as_numpy = json.loads(json.dumps(given["model"]), parse_float=np.float64, parse_int=np.int64)
    assert inspected(given, model=as_numpy).status == "pass"


def test_with_no_model_a_swapped_step_is_no_wrong_order():
    assert inspected(ported_dumps.swapped(dump(PLAIN, seq=1, first=900)), model=None).cause == "direction"


def test_with_no_model_a_running_product_keeps_its_round_base():
    step = torch.tensor(1e4 ** (-1 / 32)).nextafter(torch.ones(()))
    given = dump(PLAIN, first=3900, omega=lambda w: step ** torch.arange(32))
    assert inspected(given, model=None).base == 1e4


def test_a_pass_as_the_closest_layer_type_says_so_in_its_verdict(cli):
    given = ported_dumps.RIGHT["full layer"](F32)
    torch.save([given["before"], given["after"]], "q.pt")
    Path("config.json").write_text(json.dumps(given["model"]))
    line, doubt = (
        "inspect q.pt:0 q.pt:1 --model config.json",
        "(full_attention), but the dump cannot tell which",
    )
    assert doubt in cli(line)[1] and doubt not in cli(f"{line} --part full_attention")[1]


def test_with_no_model_other_frequencies_have_no_base():
    row = inspected(ported_dumps.RIGHT["longrope, long"](BF16), model=None)
    assert (row.status, row.config) == ("pass", "") and np.isnan(row.base)
    assert row.magnitude == pytest.approx(1.1902, abs=0.003)


def test_with_no_model_the_axes_are_found():
    row = inspected(ported_dumps.RIGHT["image"](F32), model=None)
    assert json.loads(row.config)["rope_parameters"]["mrope_section"] == [8, 12, 12]


@pytest.mark.parametrize(
    "name", ["bfloat16 positions", "cast inv_freq", "a norm between", "not rotated", "swapped"]
)
def test_with_no_model_a_defect_still_fails(name):
    make, cause, _ = ported_dumps.WRONG[name]
    assert inspected(make(F32), model=None).cause == cause


@pytest.mark.parametrize(
    ("given", "changes", "words"),
    [
        (lambda: dump(PLAIN, first=17), {"model": None, "positions": None}, "count from 17"),
        (lambda: dump(PLAIN, first=17), {"positions": None}, "give --positions"),
        (lambda: dump(L3, dtype=BF16, seq=4), {}, "63 turned too little"),
        (lambda: dump(L3, dtype=BF16, seq=4), {}, "llama3 scaling does not show yet"),
        (lambda: dump(ported_dumps.GROWING), {}, "changes past 2,048"),
        (lambda: dump(PLAIN), {}, "zero in pairs 4 and 5"),
        (lambda: dump(ported_dumps.GEMMA, PLAIN), {}, "If it came from full_attention"),
    ],
)
def test_what_is_left_open_is_said(given, changes, words):
    assert words in inspected(given(), **changes).remarks


@pytest.mark.parametrize(
    ("given", "changes", "words"),
    [
        (lambda: dump(PLAIN, seq=1), {}, "position 0"),
        (lambda: dump(PLAIN, seq=1), {"model": None}, "position 0"),
        (lambda: dump(PLAIN, seq=1, first=99), {"model": None, "positions": None}, "give --positions"),
        (lambda: dump(PLAIN, seq=1, first=99), {"positions": None}, "give --positions"),
        (lambda: dump(PLAIN), dict.fromkeys(("before", "after"), torch.zeros(1, 9, 4, 64)), "zero"),
        (lambda: dump(PLAIN, first=2**25), {}, "hide any mistake"),
    ],
)
def test_a_dump_that_cannot_tell_is_no_pass(given, changes, words):
    with pytest.raises(Unavailable, match=f"CANNOT TELL.*{words}"):
        inspected(given(), **changes)


@pytest.mark.parametrize("model", [PLAIN, None])
@pytest.mark.parametrize(
    "spoil",
    [
        torch.zeros_like,
        torch.randn_like,
        torch.ones_like,
        lambda x: x * torch.nan,
        lambda x: x * 1e30,
        lambda x: x.roll(1, 1),
        lambda x: x.flip(-1),
    ],
)
def test_garbage_fails(spoil, model):
    torch.manual_seed(0)
    assert inspected(ported_dumps.changed(dump(PLAIN, seq=9), after=spoil), model=model).status == "fail"


@pytest.mark.parametrize("width", [2, 4, 6])
def test_the_narrowest_heads_are_identified(width):
    x, config = torch.arange(1.0, 1 + 18 * width).view(1, 9, 2, width).sin(), ported_dumps.config(width=width)
    row = inspected({"before": x, "after": ported_dumps.ported(x, torch.arange(9)[None], config)})
    assert (row.status, row.rotary_dim) == ("pass", width)


def test_padding_may_hold_anything_but_a_result_may_not():
    given = dump(PLAIN)
    given["before"][0, 3], given["after"][0, 3] = torch.nan, torch.inf
    assert inspected(given).status == "pass"
    given["after"][0, 4, 1, 7] = torch.nan
    assert inspected(given).first_wrong_token == 4


@pytest.mark.parametrize(
    ("order", "view"),
    [
        ("bshd", lambda x: x[0]),
        ("bshd", lambda x: x.flatten(2)),
        ("bhsd", lambda x: x.transpose(1, 2)),
        ("bhsd", lambda x: x[0].transpose(0, 1)),
        ("sbhd", lambda x: x.transpose(0, 1)),
        ("thd", lambda x: x[0]),
        ("thd", lambda x: x),
        ("flat", lambda x: x[0].flatten(1)),
        ("flat", lambda x: x.flatten(2)),
    ],
)
@pytest.mark.parametrize("model", [PLAIN, None])
def test_every_order_is_read(order, view, model):
    row = inspected(ported_dumps.changed(dump(PLAIN), before=view, after=view), order=order, model=model)
    assert (row.status, row.base, row.seq, row.heads) == ("pass", 1e4, 48, 4)


def test_an_excerpt_stays_small_whichever_axis_is_long():
    for shape in ((9000, 1, 2, 64), (1, 9000, 2, 64), (1, 2, 9000, 64)):
        reader = Reader.of(torch.ones(()).expand(shape))
        excerpt = Dump(reader, reader, torch.zeros(1, *shape[:2], dtype=torch.int64), 1).sample
        assert excerpt.before.shape.numel() < 2**16


def test_a_wrong_order_is_named():
    given = ported_dumps.changed(
        dump(PLAIN), before=lambda x: x.transpose(1, 2), after=lambda x: x.transpose(1, 2)
    )
    with pytest.raises(UsageError, match="give --order bhsd"):
        inspected(given)
    row = inspected(given, model=None)
    assert row.cause == "layout" and "--order bhsd" in row.reason


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"after": torch.zeros(1, 47, 4, 64)}, r"but after has shape \[1, 47, 4, 64\]"),
        ({"after": torch.zeros(1, 4, 48, 64)}, "axes in one order"),
        ({"model": L3}, "heads of 128 channels"),
        ({"before": torch.zeros(1, 1, 48, 4, 64)}, "--order bshd means"),
        ({"before": torch.zeros(1, 0, 4, 64)}, "no dense values"),
        ({"before": np.zeros((1, 48, 4, 64), np.uint16)}, "give --dtype bfloat16"),
        ({"positions": np.arange(47)}, r"need \[1, 48\]"),
        ({"positions": np.arange(48) / 2}, "whole numbers"),
        ({"positions": 2**40}, "must lie within"),
        ({"positions": np.arange(144).reshape(3, 1, 48)}, "3 axes, but the RoPE has 1"),
        ({"model": PLAIN | {"rope_theta": None}}, "rope_theta is null"),
        (
            {
                "model": L3
                | {"rope_scaling": ported_dumps.LLAMA3 | {"original_max_position_embeddings": None}}
            },
            "original_max_position_embeddings is null",
        ),
        ({"order": "bsdh"}, "unknown order"),
        ({"part": "vision"}, "unknown part"),
    ],
)
def test_what_does_not_fit_is_refused(changes, words):
    with pytest.raises(UsageError, match=words):
        inspected(dump(PLAIN), **changes)


def as_numpy(x):
    return x.view(torch.int16).numpy().view(ml_dtypes.bfloat16)


SAVERS = {
    "x.npy": lambda x, path: np.save(path, as_numpy(x)),
    "wide.npy": lambda x, path: np.save(path, np.asfortranarray(x.float().numpy().astype(">f4"))),
    "bits.npy": lambda x, path: np.save(path, x.view(torch.uint16).numpy()),
    "x.npz:q": lambda x, path: np.savez_compressed(path, q=as_numpy(x), other=np.zeros(3)),
    "x.safetensors": lambda x, path: save_file({"model:q": x}, path),
    "x.pt:layers.0.q": lambda x, path: torch.save({"layers": [{"q": x.requires_grad_(), "k": x}]}, path),
    "old.pt": lambda x, path: torch.save(x, path, _use_new_zipfile_serialization=False),
    "x.bin": lambda x, path: as_numpy(x).tofile(path),
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_kind_of_file_is_read_and_refused_when_cut(name, tmp_path):
    given, paths = (
        dump(PLAIN, dtype=BF16),
        {side: f"{tmp_path}/{side} {name}" for side in ("before", "after")},
    )
    for side, text in paths.items():
        SAVERS[name](given[side].clone(), path := Path(text.partition(":")[0]))
    raw = {"shape": (1, 48, 4, 64), "dtype": "bf16"}
    assert inspected(given, **paths, **raw).max_abs_error == inspected(given).max_abs_error
    for size in (path.stat().st_size // 2, 40, 3):
        os.truncate(path, size)
        with pytest.raises(UsageError, match="cut off"):
            inspected(given, **paths, **raw)


@pytest.mark.parametrize(
    ("stored", "told", "words"),
    [
        ("<f2", "bf16", "hold float16"),
        (ml_dtypes.bfloat16, "f16", "hold bfloat16"),
        (">f4", "f32", "big-endian"),
    ],
)
def test_misread_bytes_are_no_wrong_port(stored, told, words, tmp_path):
    given, paths = dump(PLAIN), {side: tmp_path / side for side in ("before", "after")}
    for side, path in paths.items():
        given[side].numpy().astype(stored).tofile(path)
    with pytest.raises(UsageError, match=words):
        inspected(given, **paths, shape=(1, 48, 4, 64), dtype=told)


def test_a_damaged_or_packed_file_is_refused(tmp_path):
    np.save(plain := tmp_path / "x.npy", x := dump(PLAIN)["before"].numpy())
    np.savez_compressed(packed := tmp_path / "x.npz", x)
    plain.write_bytes(plain.read_bytes().replace(b"), }", b"    ", 1))
    packed.write_bytes(packed.read_bytes()[:60] + b"\xff" * 60 + packed.read_bytes()[120:])
    (zipped := tmp_path / "x.npy.gz").write_bytes(gzip.compress(x.tobytes()))
    for path, words in ((plain, "damaged"), (packed, "damaged"), (zipped, "unpack it")):
        with pytest.raises(UsageError, match=words):
            rope_bench.inspect(path, path)


class Trap:
    def __reduce__(self):
        return Path("ran").touch, ()


def test_a_files_code_never_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({"q": Trap()}, "x.pt")
    np.save("x.npy", np.array([Trap()]))
    for name in ("x.pt", "x.npy"):
        with pytest.raises(UsageError, match="objects"):
            rope_bench.inspect(name, name)
    assert not Path("ran").exists()


def test_the_readme_example_its_exports_and_its_statuses(cli):
    given = dump(L3, ported_dumps.config(5e5, width=128), dtype=BF16, seq=512)
    save_file({"q_in": given["before"], "q_out": given["after"]}, "dump.safetensors")
    Path("config.json").write_text(json.dumps(L3))
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    typed, shown = re.search(r"\$ rope-bench (inspect [^\n]*)\n(.*?)\.\.\.\n```", readme, re.DOTALL).groups()
    status, printed = cli(f"{typed} --out run.jsonl --html a.html --csv a.csv --markdown a.md --junit a.xml")
    assert status == 1 and printed.startswith(" ".join(shown.split()))
    assert Path("a.html").read_text(encoding="utf-8").count("<svg") == 2
    assert "scaling is not applied" in Path("a.md").read_text(encoding="utf-8")
    assert ElementTree.parse("a.xml").find(".//failure").get("type") == "frequency"
    assert pd.read_csv("a.csv").base.tolist() == rope_bench.load_results("run.jsonl").base.tolist() == [5e5]
    status, again = cli("report run.jsonl --markdown a.md")
    assert status == 1 and again.startswith(printed.partition(" Results:")[0])
    assert cli("inspect dump.safetensors:q_in dump.safetensors:q_out")[0] == 0
    np.save("one.npy", np.ones((1, 1, 4, 128), np.float32))
    assert cli("inspect one.npy one.npy --model config.json --html b.html")[0] == 3
    for line, words in {
        "inspect dump.safetensors dump.safetensors": "It has q_in, q_out",
        "inspect none.npy one.npy": "No such file",
        "inspect one.npy one.npy --out run.jsonl": "already exists",
        "inspect one.npy one.npy --csv one.npy": "named twice",
        f"report run.jsonl {Path(__file__).parents[1]}/fixtures/format-1-verify.jsonl": "apart",
    }.items():
        status, printed = cli(line)
        assert status == 2 and words in printed


@pytest.mark.parametrize(
    "block",
    [
        {"rope_type": "yarn", "original_max_position_embeddings": 512},
        {"rope_type": "proportional"},
        {"mrope_section": [3, 3, 2], "mrope_interleaved": True},
    ],
)
def test_a_case_has_its_layers_frequencies_and_axes(block):
    layer = read_model({"head_dim": 64, "max_position_embeddings": 8192, "rope_parameters": block}).layer(
        None
    )
    case = layer_case(layer, positions="scattered")
    assert np.array_equal(frequencies(case)[0], layer.frequencies(None)[0])
    assert np.array_equal(pair_axis(case), layer.pair_axis())


@pytest.mark.parametrize("kind", [LlamaConfig, SimpleNamespace])
def test_a_model_may_be_a_config_object(kind):
    config = kind(head_dim=64, rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    assert inspected(dump(PLAIN), model=config).cause == "frequency"
    assert select("verify", model_sources=[config]).remarks[0].count("base 500000") == 1


@pytest.mark.parametrize(
    ("name", "dtype"), [*in_turns(live_models.RIGHT, step=2), *in_turns(live_models.UNUSUAL)]
)
def test_a_right_model_passes(name, dtype):
    rows = rope_bench.inspect_model((live_models.RIGHT | live_models.UNUSUAL)[name](dtype))
    assert set(rows.status) == {"pass"} and len(rows) == 2 * 2 * rows.use.nunique()


@pytest.mark.parametrize(
    ("name", "dtype"), [*in_turns(live_models.WRONG, step=2), *in_turns(live_models.DISTURBED)]
)
def test_a_wrong_model_gets_its_cause_and_no_other(name, dtype):
    make, cause = (live_models.WRONG | live_models.DISTURBED)[name]
    model, config = made if isinstance(made := make(dtype), tuple) else (made, None)
    assert set(rope_bench.inspect_model(model, config=config).cause.dropna()) == {cause}


def test_a_float32_model_may_not_have_narrow_tables():
    def rotate(q, k, cos, sin):
        return live_models.apply_rotary_pos_emb(q, k, cos.bfloat16(), sin.bfloat16())

    rows = rope_bench.inspect_model(live_models.with_rotation(live_models.model(), rotate))
    assert set(rows.cause.dropna()) == {"arithmetic-precision"}


def test_narrow_angles_have_one_cause_near_and_far():
    def forward(x, position_ids):
        angles = position_ids[..., None].bfloat16() * tables.inv_freq.repeat(2).bfloat16()
        return angles.cos(), angles.sin()

    tables = (model := live_models.model()).model.rotary_emb
    tables.forward = forward
    assert set(rope_bench.inspect_model(model).cause) == {"angle-precision"}


@pytest.mark.parametrize(("in_place", "causes"), [(2, set()), (1, {"pairing"})])
def test_latent_attention_may_leave_its_pairs_in_place_in_both_q_and_k(in_place, causes, monkeypatch):
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as family

    def rotate(*args, own=family.apply_rotary_pos_emb_interleave):
        halves = own(*args)
        return *(x.unflatten(-1, (2, -1)).mT.flatten(-2) for x in halves[:in_place]), *halves[in_place:]

    monkeypatch.setattr(family, "apply_rotary_pos_emb_interleave", rotate)
    rows = rope_bench.inspect_model(live_models.model("deepseek_v3", **live_models.LATENT))
    assert set(rows.cause.dropna()) == causes


def test_a_model_from_the_command_line(cli):
    live_models.model().save_pretrained("tiny")
    status, printed = cli("inspect-model tiny --dtype bf16 --device cpu --html a.html")
    assert status == 0 and "PASSED: tiny rotates as its config says in 16 recordings" in printed
    Path("mine.py").write_text(
        "import transformers\nmodel = transformers.AutoModel.from_pretrained('tiny').half()\n"
    )
    status, printed = cli("inspect-model mine.py:model --config tiny")
    assert status == 1 and "rounded to float16" in printed and "q and k of layers 0 and 1" in printed
    assert cli("inspect-model ./none")[0] == cli("inspect-model none.py:model")[0] == 2


def test_a_gap_makes_a_model_incomplete():
    model = live_models.model()
    model.config.rope_theta = 5e5
    with pytest.raises(Unavailable, match=r"INCOMPLETE.*was not used: rope_theta"):
        rope_bench.inspect_model(model)
