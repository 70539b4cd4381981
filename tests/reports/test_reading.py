import math
import subprocess
import sys

import pandas as pd
import pytest

from rope_bench import load_results
from rope_bench._errors import UsageError
from rope_bench._results.reading import read_run


def test_shards_in_any_order_equal_the_whole_run(results):
    whole, shards = results(), [results(shard=[index, 3]) for index in (1, 2, 3)]
    for backend in ("zeta", "alpha"):
        for ordinal in range(10):
            for run in (whole, shards[ordinal % 3]):
                run.row("pass", backend, ordinal=ordinal, seq=ordinal)
    merged = load_results(*(shard.write() for shard in reversed(shards)))
    pd.testing.assert_frame_equal(merged, load_results(whole.write()))
    assert list(merged["seq"]) == [*range(10)] * 2


def test_an_empty_shard_changes_no_column_type(results):
    full = results("perf", shard=[1, 2]).timing(100).write()
    empty = results("perf", shard=[2, 2]).backend().write()
    pd.testing.assert_frame_equal(load_results(empty, full), load_results(full, partial=True))


def test_numbers_stored_as_text_and_absent_values(results):
    run = (
        results().row("fail", bound_ratio="inf", max_abs_error="nan", nmse=None, cause="pairing").row("crash")
    )
    rows = load_results(run.write())
    assert rows["bound_ratio"][0] == math.inf
    assert rows[["max_abs_error", "nmse", "max_ulp"]].isna().all(axis=None)
    assert rows["cause"].isna().tolist() == [False, True]


def test_samples_stay_out_of_the_flat_rows(results):
    path = results("perf").timing(100, samples_us=[99, 101.5]).row("fail").write()
    assert [list(samples) for samples in read_run(path).rows["samples_us"]] == [[99, 101.5], []]
    rows = load_results(path)
    assert not {"samples_us", "copy_samples_us", "nan_ratio"} & set(rows)
    assert rows["bytes"].tolist() == [200_000_000, pd.NA]
    assert rows["noisy"].tolist() == [False, False]


def test_an_absent_axis_takes_its_default_and_an_unknown_key_is_ignored(results):
    run = results().row(added_later=1, layout="added-later")
    del run.records[0]["heads"]
    row = load_results(run.write()).iloc[0]
    assert (row["heads"], row["layout"]) == (4, "added-later")


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\n\n"),
        lambda data: data.rstrip(),
    ],
    ids=["byte-order mark", "CRLF", "blank lines", "no last newline"],
)
def test_ordinary_ways_of_saving_a_file(results, resave):
    path = results().row("fail", reason="off by ± 1\u2028µs").write()
    expected = load_results(path)
    path.write_bytes(resave(path.read_bytes()))
    pd.testing.assert_frame_equal(load_results(path), expected)
    assert read_run(path).end.seconds == 1.5


@pytest.mark.parametrize(
    "bytes_kept", [-40, 0, 1, 2], ids=["in a key", "in text", "in a character", "after it"]
)
def test_a_file_cut_mid_line_keeps_its_whole_rows(results, bytes_kept):
    path = results().row().row("fail", reason="±").write()
    data = path.read_bytes()
    path.write_bytes(data[: data.index("±".encode()) + bytes_kept])
    with pytest.warns(UserWarning, match="line 4 is cut off"):
        run = read_run(path)
    assert (list(run.rows["status"]), run.end) == (["pass"], None)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "the file is empty"),
        (lambda data: b"backend,status\n", "line 1: not a results record"),
        (lambda data: data.decode().encode("utf-16"), "line 1: .*not UTF-8"),
        (lambda data: data.replace(b'"format":1', b'"format":2'), "format 2 is newer"),
        (lambda data: data.replace(b'"plan"', b'"shard":[3,2],"plan"', 1), "shard 3/2"),
        (lambda data: data.replace(b'"pass"', b'"passed"'), "line 3: .*'passed'.*status"),
        (lambda data: data.replace(b'"status"', b'"state"'), "line 3: .*status"),
        (lambda data: data.replace(b'"seq":7', b'"seq":"long"'), "line 3: .*seq"),
        (lambda data: data.replace(b'"seq":7', b'"seq":99999999999999999999'), "too large"),
        (lambda data: data.replace(b'"seq":7', b'"seq":'), "line 3: not a results record"),
        (lambda data: data + data, "more than one run"),
    ],
)
def test_a_damaged_file_is_refused_by_name(results, damage, message):
    path = results().row().write()
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UsageError, match=f"{path.name}.*{message}"):
        read_run(path)


def test_a_line_without_end_is_refused_unread(tmp_path):
    with (path := tmp_path / "vast").open("wb") as file:
        file.truncate(2**36)
    with pytest.raises(UsageError, match="over 64 MiB long"):
        read_run(path)


def test_rows_that_are_not_a_whole_run_load_only_on_request(results):
    partial = {
        "interrupted": results().row().write(ended=False),
        "is missing": results(shard=[1, 2]).row().write(),
        "stopped early": results().backend(planned=2).row().write(),
        "nothing ran": results().backend(unavailable="no GPU").write(),
    }
    for words, path in partial.items():
        with pytest.raises(UsageError, match=f"{words}.*partial=True"):
            load_results(path)
        assert len(load_results(path, partial=True)) == (words != "nothing ran")
    with pytest.warns(UserWarning, match="stopped early"):
        assert len(load_results(results().backend(planned=2).row("fail").write())) == 1


def test_a_missing_file(tmp_path):
    with pytest.raises(UsageError, match=r"gone\.jsonl: No such file"):
        load_results(tmp_path / "gone.jsonl")


def test_a_summary_needs_no_heavy_library():
    script = "import sys, rope_bench._reports.terminal, rope_bench._reports.exports; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "pandas" in modules
    assert not {"torch", "matplotlib", "jinja2"} & set(modules)
