"""Each gets one line and exit status 2, and loses nothing."""

import lzma
import shlex
from pathlib import Path

import pytest

import rope_bench
from rope_bench._cases.suite import load_suite

WIDE = f"seq = {list(range(1, 1002))}\nheads = {list(range(1, 1002))}\nbatch = {list(range(1, 1002))}"
DEEP = "[" * 5000 + "]" * 5000
ONE_CASE = ("-b", "torch", "--case", "seq=2")


def assert_refused(ran, *words):
    assert ran.status == 2 and len(ran.err.splitlines()) == 1, ran
    assert all(word in ran.err for word in words), ran.err
    assert not list(Path().glob("results/*"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("-b trition", "did you mean 'triton'"),
        ("-b kernel.py", "kernel.py:my_rope"),
        ("-b absent.py:rope", "absent.py: no such file"),
        ("-b absent.module:rope", "unknown module or backend 'absent.module'"),
        ("-b a=torch -b a=triton", "two backends are called 'a'"),
        ("-b fault", "as in -b fault:NAME"),
        ("-b torch:fast", "takes nothing after a colon"),
        ("-s standrd", "did you mean 'standard'"),
        ("-s absent.toml", "absent.toml: No such file"),
        ("-s ~absent.toml", "~absent.toml: No such file"),
        ("--model ~absent.json", "~absent.json: No such file"),
        (f"--out {'n' * 300}.jsonl", "cannot be written"),
        pytest.param(f"-b {'n' * 300}.py:rope", "no such file", id="long kernel name"),
        pytest.param(f"-s {'n' * 300}", "unknown suite", id="long suite name"),
        pytest.param(f"--set scaling_parameters={DEEP}", "nested more than 64 deep", id="deep"),
        ("-b KERNEL.PY", "KERNEL.PY:my_rope"),
        ("-b torch --device cpuu", "--device cpuu is not a torch device; use cpu, cuda or cuda:N"),
        ("-b torch -b onnxruntime -b opencl --device cpuu", "no OpenCL device answers to --device cpuu"),
        ("-b opencl --device cpuu", "no OpenCL device answers to --device cpuu"),
        ("--set seq=8.5", "seq cannot be '8.5'"),
        ("-b ~absent.py:rope", "~absent.py: no such file"),
        ("--set haed_dim=64", "did you mean 'head_dim'"),
        ("--set dtype=bfloat61", "did you mean 'bfloat16'"),
        ("--set dtype=[red]x[/red]", "'[red]x[/red]'"),
        ("--set dtype", "expected AXIS=VALUE"),
        ("--set seq=-1", "seq cannot be '-1'"),
        (f"--set seq={10**30}", "seq cannot be"),
        ("--set rotary_dim=7", "even count"),
        ("-s smoke --set rotary_dim=256", "rotary_dim 256 is wider than head_dim"),
        ("--case 'head_dim=8 rotary_dim=16'", "wider than head_dim 8"),
        ("-b torch -s smoke --case f32-nothing", "no case f32-nothing in smoke"),
        ("--shard 0/4", "I from 1 to N"),
        ("--shard 5/4", "I from 1 to N"),
        pytest.param(f"--shard 1/{'9' * 5000}", "I from 1 to N", id="a vast shard"),
        ("--angles exakt", "did you mean 'exact'"),
        ("--timeout 0", "timeout must be above 0"),
        ("--resume", "--resume needs --out"),
        ("--out .", ".: cannot be written"),
        ("--out /dev/null", "/dev/null: cannot be written"),
        ("--out file/run.jsonl", "file/run.jsonl: cannot be written"),
        ("--html file/page.html", "file/page.html: cannot be written"),
        ("--out same --csv same", "named twice"),
        ("--out -", "--out takes a file"),
        ("--csv -", "give /dev/stdout"),
        ("--junit file", "not an earlier --junit export"),
        ("--out file", "file already exists"),
        ("--out file --resume", "not a results record"),
    ],
)
def test_bad_arguments(cli, arguments, words):
    Path("file").write_text("precious")
    assert_refused(cli("verify", *shlex.split(arguments)), words)
    assert Path("file").read_text() == "precious"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[[grid]]\nhaed_dim = 64", "unknown axis 'haed_dim'; did you mean 'head_dim'"),
        ("[[grid]]\nsampel = 4", "did you mean 'sample'"),
        ("[[grid]]\ndtype = 'flaot16'", "unknown dtype 'flaot16'; did you mean 'float16'"),
        ("[[grid]]\nrotary_dim = 7", "rotary_dim cannot be 7"),
        ("[[grid]]\nhead_dim = 64\nrotary_dim = [32, 128]", "rotary_dim 128 is wider than head_dim 64"),
        ("[[grid]]\nseq = []", "seq has no values"),
        ("[[grid]]\nscaling = {rope_type = 'yarn', facter = 2}", "did you mean 'factor'"),
        ("[[grids]]\nseq = 1", "did you mean 'grid'"),
        ("seq = 1", "must stand under [[grid]]"),
        ("[[grid]\n", "not valid TOML"),
        ("", "has no [[grid]]"),
        ("include = 'suite one.toml'", "includes itself"),
        pytest.param(f"[[grid]]\nseq = {DEEP}", "nested more than 64 deep", id="deep list"),
        pytest.param(f"[[grid]]\nseq{'.a' * 500} = 1", "nested more than 64 deep", id="deep table"),
        pytest.param("[a" + """ . "b.\\"".'c'""" * 500 + "]", "nested more than 64 deep", id="quoted keys"),
        (f"[models.m]\nmodel_type = 'llama'\nhead_dim = {2**40}", "head_dim must be at most 1,048,576"),
        pytest.param(f"[[grid]]\n{WIDE}", "past the limit of 1,000,000", id="crossed"),
        pytest.param(f"[[grid]]\nsample = 2000000\n{WIDE}", "past the limit of 1,000,000", id="sampled"),
    ],
)
def test_bad_suites(cli, text, words):
    Path("suite one.toml").write_text(text)
    for command in (["verify", "-s"], ["verify", "--set", "pairing=half", "-s"], ["suites"]):
        assert_refused(cli(*command, "suite one.toml"), "suite one.toml", words)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[[failure]]\nlayuot = 'padded'", "entry 1: unknown axis 'layuot'; did you mean 'layout'"),
        ("[[failure]]\nseq = 1\n[[failure]]\ncause = 'pairng'", "entry 2: unknown cause 'pairng'; did you"),
        ("[[failure]]\nreason = 'all of it'", "would match every case"),
        ("[[failure]]\ndtype = []", "dtype has no values"),
        ("[[failures]]\nseq = 1", "did you mean 'failure'"),
        pytest.param(f"[[failure]]\nseq = {DEEP}", "nested more than 64 deep", id="deep"),
    ],
)
def test_bad_known_failures(cli, text, words):
    Path("known.toml").write_text(text)
    assert_refused(cli("verify", "--known-failures", "known.toml"), "known.toml", words)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def ropes(x, cos, sin): ...", "did you mean 'ropes'"),
        ("def rope(x, coss, sin): ...", "did you mean 'cos'"),
        ("def rope(k, cos, sin): ...", "either x, or q and k"),
        ("def rope(x, positions): ...", "must take cos and sin, or"),
        ("rope = 3", "neither a function nor"),
        ("class rope:\n    def __init__(self, dim): ...", "rope has no method forward"),
        ("rope = rope_bench.kernel(when=lambda case: case.width)(right)", "`when` raised AttributeError"),
    ],
)
def test_bad_kernels(cli, kernels, source, words):
    assert_refused(cli("verify", "-b", f"{kernels(source)}:rope", "-s", "smoke"), words)


@pytest.mark.parametrize("command", ["verify", "backends"])
def test_a_kernel_that_fails_to_import_shows_its_own_traceback(cli, kernels, command):
    ran = cli(command, "-b", f"{kernels('width = 1 // 0')}:rope")
    assert ran.status == 2
    assert "width = 1 // 0" in ran.err and "ZeroDivisionError" in ran.err
    assert ran.err.count('File "') == 1


def test_a_device_is_bad_usage_only_if_no_backend_knows_its_name(cli):
    assert_refused(cli("audit", "sine-flipped", "--device", "cpuu"), "use cpu, cuda or cuda:N")
    absent = cli("verify", *ONE_CASE, "--device", "cuda:99")
    assert absent.status == 3 and "NOTHING RAN" in absent.out
    for device in ("cuda:99", "99"):
        assert cli("verify", "-b", "opencl", "--case", "seq=2", "--device", device).status == 3
    numbered = cli("verify", *ONE_CASE, "-b", "opencl", "--device", "0")
    assert numbered.status == 3 and "1 of 1 case passed" in numbered.out


@pytest.mark.parametrize("flag", ["-s", "--known-failures", "--model"])
def test_a_file_of_weights_is_not_loaded(cli, flag):
    with Path("weights.bin").open("wb") as file:
        file.truncate(2**36)
    assert_refused(cli("verify", flag, "weights.bin"), "weights.bin", "the limit is 64 MiB")


def test_includes_count_once_and_nest_64_deep(cli):
    for depth in range(65):
        Path(f"{depth}.toml").write_text(f"include = ['{depth + 1}.toml', './{depth + 1}.toml']")
    Path("65.toml").write_text("[[grid]]\nseq = [1, 2]")
    assert [grid.axes for grid in load_suite("1.toml").grids] == [{"seq": (1, 2)}]
    assert_refused(cli("verify", "-s", "0.toml"), "0.toml: its includes are nested more than 64 deep")


@pytest.mark.parametrize(
    ("first_line", "words"),
    [
        ('{"record":"run","format":1.0}', "format must be an integer such as 1, not 1.0"),
        ('{"record":"run","format":"1"}', 'format must be an integer such as 1, not "1"'),
        pytest.param(f'{{"record":{DEEP}}}', "nested too deep", id="deep"),
    ],
)
def test_bad_results(cli, first_line, words):
    Path("run.jsonl").write_text(f"{first_line}\n")
    assert_refused(cli("report", "run.jsonl"), "run.jsonl", words)


def test_a_file_without_a_whole_first_line_is_left_alone(cli):
    resume = "verify", *ONE_CASE, "--out", "run.jsonl", "--resume"
    assert cli(*resume).status == 0
    stored = Path("run.jsonl").read_text()
    Path("run.jsonl").write_text(joined := stored.replace("\n", ""))
    assert_refused(cli(*resume), "not a results record")
    assert Path("run.jsonl").read_text() == joined


@pytest.mark.parametrize(
    "case",
    [
        *("seq=1e12", "spare_rows=1e12"),
        *("batch=0 seq=1e12", "batch=0 seq=1e12 source=angles", "batch=1e12 seq=0", "batch=0 heads=1e12"),
    ],
)
def test_a_case_that_cannot_fit_is_not_the_kernels_fault(cli, case):
    assert cli("verify", "-b", "torch", "--case", case, "--out", "run.jsonl").status == 3
    (row,) = rope_bench.load_results("run.jsonl").itertuples()
    assert row.status == "unsupported" and "GiB of memory" in row.reason


def test_a_message_that_is_not_utf8_is_stored(cli, kernels):
    path = kernels("def rope(x, cos, sin): raise OSError(os.fsdecode(bytes([97, 255])))")
    assert cli("verify", "-b", f"{path}:rope", "--case", "seq=2", "--out", "run.jsonl").status == 1
    assert "OSError: a?" in rope_bench.load_results("run.jsonl").reason[0]


def test_stored_results_are_never_lost(cli):
    assert cli("verify", *ONE_CASE, "--out", "run.jsonl").status == 0
    stored = Path("run.jsonl").read_text()
    assert_refused(cli("verify", *ONE_CASE, "--out", "run.jsonl"), "already exists")
    assert_refused(cli("verify", *ONE_CASE, "--csv", "run.jsonl"), "not an earlier --csv export")
    assert_refused(cli("verify", "-b", "torch", "--out", "run.jsonl", "--resume"), "other backends, suites")
    assert cli("verify", *ONE_CASE, "--out", "run.jsonl", "--resume").status == 0
    assert Path("run.jsonl").read_text() == stored
    Path("run.xz").write_bytes(packed := lzma.compress(stored.encode()))
    assert rope_bench.load_results("run.xz").equals(rope_bench.load_results("run.jsonl"))
    assert_refused(cli("verify", *ONE_CASE, "--out", "run.xz", "--resume"), "is compressed")
    assert_refused(cli("report", "run.jsonl", "--csv", "run.xz"), "not an earlier --csv export")
    assert Path("run.xz").read_bytes() == packed
    for damaged in (packed[:-20], packed[:60] + packed[61:]):
        Path("damaged.xz").write_bytes(damaged)
        assert_refused(cli("report", "damaged.xz"), "damaged.xz", "is damaged")
    Path("newer.jsonl").write_text(stored.replace('"format":1', '"format":2'))
    assert_refused(cli("report", "newer.jsonl"), "newer.jsonl", "upgrade rope-bench")


def test_an_export_never_replaces_a_kernel_or_follows_a_loop(cli, kernels, tmp_path):
    before = (path := kernels()).read_text()
    assert_refused(cli("verify", "-b", f"{path}:right", "--case", "seq=2", "--csv", path), "named twice")
    assert path.read_text() == before
    (tmp_path / "loop").symlink_to("loop")
    assert_refused(cli("verify", *ONE_CASE, "--csv", "loop"), "cannot be written")


@pytest.mark.parametrize("command", [[], ["verify"], ["audit"]])
def test_flags_do_not_seem_to_take_a_value(cli, command):
    assert "--help" in (said := cli(*command, "-h").out) and "bool" not in said
