import gzip
import os
from pathlib import Path

import pytest

from rope_bench._errors import UsageError
from rope_bench._reports.exports import write_exports
from rope_bench._reports.merged import Merged
from rope_bench._reports.saving import refuse_bad_place, saved

KINDS = ("csv", "html", "markdown", "junit")


def test_an_export_replaces_its_own_kind_and_no_other(results, tmp_path):
    run, paths = results().row().read(), {kind: tmp_path / kind for kind in KINDS}
    write_exports(Merged([run]), **paths)
    files = {kind: path.read_bytes() for kind, path in paths.items()} | {
        "kernel": b"import torch\n",
        "results": gzip.compress((tmp_path / run.name).read_bytes()),
        "their table": b"backend,time\n",
        "their page": b"<!doctype html>\n<title>notes</title>",
        "their notes": b"## rope-bench notes\n",
        "their tests": b'<?xml version="1.0"?>\n<testsuites name="pytest">',
    }
    for kind, path in paths.items():
        for name, content in files.items():
            path.write_bytes(content)
            if name != kind:
                with pytest.raises(UsageError, match=f"not an earlier --{kind} export"):
                    refuse_bad_place(kind, path)
                assert path.read_bytes() == content
        path.write_bytes(files[kind])
    write_exports(Merged([results().row("fail", reason="so wrong").read()]), **paths)
    assert all(b"so wrong" in path.read_bytes() for path in paths.values())


def test_a_failed_export_leaves_the_old_one_whole(results, tmp_path):
    write_exports(Merged([results().row().read()]), csv=(path := tmp_path / "rows.csv"))
    old, names = path.read_bytes(), sorted(tmp_path.iterdir())
    with pytest.raises(KeyboardInterrupt), saved("csv", path) as file:
        file.write("half")
        raise KeyboardInterrupt
    assert (path.read_bytes(), sorted(tmp_path.iterdir())) == (old, names)


def test_a_file_that_appears_during_the_run_is_kept(tmp_path):
    with pytest.raises(UsageError, match="not an earlier"), saved("csv", path := tmp_path / "new"):
        path.write_text("precious")
    assert path.read_text() == "precious"


def test_links_modes_and_pipes_stay_what_they_are(tmp_path):
    (target := tmp_path / "target").touch(0o640)
    (link := tmp_path / "link").symlink_to(target)
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    for path in (link, pipe):
        with saved("csv", path) as file:
            file.write("rows")
    assert link.is_symlink() and (target.read_text(), target.stat().st_mode & 0o777) == ("rows", 0o640)
    assert os.read(reader, 9) == b"rows"
    os.close(reader)


def test_the_standard_output_keeps_all_that_it_is_given(capfd):
    with saved("csv", Path("/dev/stdout")) as file:
        file.write("rows\n")
    os.write(1, b"summary")
    assert capfd.readouterr().out == "rows\nsummary"
