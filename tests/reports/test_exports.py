import csv
import re
from xml.etree import ElementTree

import pandas as pd
import pytest
from markdown_it import MarkdownIt

from rope_bench._errors import UsageError
from rope_bench._reports.exports import write_exports
from rope_bench._reports.merged import Merged
from rope_bench._reports.text import printable


def test_csv_keeps_every_row_and_number(results, tmp_path):
    verify = results().row("fail", reason='± "1", then\n2', bound_ratio="inf", max_position=-5, nmse=1 / 3)
    write_exports(Merged([verify.read(), results("perf").timing(100).read()]), csv=tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8", newline="") as file:
        first, second = csv.DictReader(file)
    assert (first["reason"], first["bound_ratio"], first["max_position"]) == ('± "1", then\n2', "inf", "-5")
    assert (float(first["nmse"]), first["time_us"]) == (1 / 3, "")
    assert (second["bytes"], second["time_us"], second["noisy"]) == ("200000000", "100.0", "False")
    assert "samples_us" not in first


@pytest.mark.parametrize("formula", ["=1+1", "+1", "-1+1", "@SUM(A1)", " =1", "\n=1", "\t=1", "\r=1"])
def test_csv_text_is_never_a_formula(results, tmp_path, formula):
    run = results(device=formula).row("fail", formula, reason=formula, grid=formula, cause=formula)
    write_exports(Merged([run.read()]), csv=tmp_path / "out.csv")
    row = pd.read_csv(tmp_path / "out.csv").iloc[0]
    for column in ("backend", "device", "reason", "grid", "cause"):
        assert row[column][0] in "'\\"
        assert row[column].removeprefix("'") == printable(formula)


def junit(runs, tmp_path):
    write_exports(Merged(runs), junit=tmp_path / "out.xml")
    return ElementTree.parse(tmp_path / "out.xml").getroot()


def test_junit_counts_and_diagnosis(results, tmp_path):
    run = results().row().row("fail", reason="off", cause="pairing").finding()
    for status in ("error", "crash", "timeout", "unsupported", "xfail"):
        run.row(status, "other")
    root = junit([run.read()], tmp_path)
    assert [root.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["7", "1", "3", None]
    assert [suite.get("skipped") for suite in root] == ["0", "2"]
    assert [(suite.get("name"), suite.get("tests")) for suite in root] == [
        ("verify.mine", "2"),
        ("verify.other", "5"),
    ]
    failure = root.find(".//failure")
    assert failure.attrib == {"message": "off", "type": "pairing"}
    assert "measured on its simplest case: it pairs neighbours" in failure.text
    assert "reproduce: rope-bench verify" in failure.text


def test_junit_is_not_green_for_an_empty_or_incomplete_run(results, tmp_path):
    for run in (results().read(), results().row().read(ended=False), results(shard=[1, 2]).row().read()):
        assert junit([run], tmp_path).get("errors") == "1"


def test_junit_stays_valid_with_control_characters(hostile_runs, hostile, tmp_path):
    assert junit(hostile_runs, tmp_path).find(".//failure").get("message") == printable(hostile)


def test_markdown_keeps_users_text_as_text(hostile_runs, hostile, tmp_path):
    write_exports(Merged(hostile_runs), markdown=tmp_path / "out.md")
    blocks = MarkdownIt("commonmark").enable("table").parse((tmp_path / "out.md").read_text("utf-8"))
    spans = [span for block in blocks for span in block.children or ()]
    assert {span.content for span in spans if span.type not in ("text", "strong_open", "strong_close")} == {
        "<br>",
        "verify -s standard",
    }
    shown = [
        part.content for part in (*spans, *blocks) if part.type in ("text", "fence") and "=1" in part.content
    ]
    assert len(shown) > 10
    assert all(printable(hostile) in text for text in shown)
    assert spans[0].content.startswith("rope-bench FAILED")


def test_githubs_step_summary_is_added_to(results, tmp_path, monkeypatch):
    shared, own = tmp_path / "shared", tmp_path / "own"
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(shared))
    shared.write_text("earlier")
    for path in (shared, own):
        write_exports(Merged([results().row().read()]), markdown=path)
    assert own.read_text("utf-8").startswith("## rope-bench PASSED")
    assert shared.read_text("utf-8") == "earlier\n\n" + own.read_text("utf-8")


def test_every_export_lists_all_that_was_not_tested_in_one_order(results, tmp_path):
    gaps = {"needs a GPU": ["graph replay"], "in another suite": ["the vast sizes of `-s limits`"]}
    gaps["not declared"] = [f"gap{number}x" for number in range(20)]
    for stored in (gaps, dict(reversed(gaps.items()))):
        run = results().backend(not_tested=stored).row().read()
        paths = {kind: tmp_path / kind for kind in ("csv", "html", "markdown", "junit")}
        write_exports(Merged([run]), **paths)
        for path in paths.values():
            listed = re.findall(r"gap\d+x|CUDA graphs|very large", path.read_text("utf-8"))
            assert list(dict.fromkeys(listed)) == ["very large", "CUDA graphs", *gaps["not declared"]]


def test_a_command_cannot_close_its_markdown_fence(results, tmp_path):
    command = "a\n```\n# b"
    write_exports(
        Merged([results().row("fail").finding(command=command).read()]), markdown=tmp_path / "out.md"
    )
    blocks = MarkdownIt().parse((tmp_path / "out.md").read_text("utf-8"))
    assert [block.content for block in blocks if block.type == "fence"] == [command + "\n"]


@pytest.mark.parametrize("command", ["verify", "perf"])
@pytest.mark.parametrize("statuses", [(), ("unsupported",), ("crash",)], ids=str)
def test_every_report_of_a_run_with_no_measurement(results, summary, tmp_path, command, statuses):
    run = results(command)
    for status in statuses:
        run.row(status, grid="precision", max_position=8)
    paths = {kind: tmp_path / kind for kind in ("csv", "html", "markdown", "junit")}
    write_exports(Merged([run.read()]), **paths)
    headline = summary(run.read()).splitlines()[-1]
    assert headline.startswith("FAILED" if "crash" in statuses else "NOTHING RAN")
    assert headline in paths["html"].read_text("utf-8")
    assert len(pd.read_csv(paths["csv"])) == len(statuses)


def test_a_path_that_cannot_be_written(results, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match=r"out\.csv: cannot be written"):
        write_exports(Merged([results().row().read()]), csv=tmp_path / "file" / "out.csv")
