import html
import json
import os
import re
import shutil
import subprocess

import pytest

from rope_bench._reports.html import CASES_SHOWN, html_page
from rope_bench._reports.merged import merge
from rope_bench._reports.text import printable

CHROMIUM_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --dump-dom"
)


@pytest.fixture
def in_browser(tmp_path):
    """What a function's body returns when it runs in the page."""
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("needs Chromium on PATH")

    def run(page, body):
        script = f"<script>document.body.dataset.answer = JSON.stringify((() => {{{body}}})())</script>"
        path = tmp_path / "page.html"
        path.write_text(page.replace("</body>", script + "</body>"), encoding="utf-8")
        flags = [*CHROMIUM_FLAGS.split(), f"--user-data-dir={tmp_path / 'profile'}"]
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            flags.append("--no-sandbox")
        dom = subprocess.check_output([browser, *flags, path.as_uri()], encoding="utf-8", timeout=120)
        return json.loads(html.unescape(re.search(r'data-answer="([^"]*)"', dom)[1]))

    return run


def test_every_section_in_order_offline_with_users_text_as_text(hostile_runs, hostile):
    page = html_page(merge(hostile_runs))
    sections = ["findings", "features", "errors", "position", "bandwidth", "hardware", "environment", "cases"]
    assert re.findall(r'<section id="(\w+)"', page) == sections
    assert page.count("<svg") == 3
    assert "copy (the ceiling)" in page
    assert not re.search(r'<(img|link)|\b(src|href)="[^#]|url\([^#]|@import', page)
    assert page.count("</script>") == 1
    assert page.count("=1+1") == html.unescape(page).count(printable(hostile)) > 20
    ids = re.findall(r' id="([^"]*)"', page)
    assert len(ids) == len(set(ids))


def test_the_feature_matrix(results):
    run = results().row("pass", "a", inplace=True).row("fail", "a", inplace=True).row("pass", "b")
    text = " ".join(re.sub("<[^>]*>", " ", html_page(merge([run.read()]))).split())
    assert "option a b in place 1/2 –" in text


def test_a_large_run_stays_small_and_keeps_its_rare_failures(results):
    run = results()
    for seq in range(3000):
        run.row("fail", seq=seq, cause="pairing", reason="wrong " * 20)
    page = html_page(merge([run.row("crash", reason="the one crash").read()]))
    assert f"{CASES_SHOWN} of 3,001" in page
    assert "the one crash" in page
    assert len(page) < 400_000


def test_sorting_and_filtering(results, in_browser):
    run = results().row("fail", reason="A", bound_ratio=100, heads=3, dtype="bfloat16")
    run.row("fail", reason="B", bound_ratio="nan", heads=32, dtype="float16")
    run.row("fail", reason="C", bound_ratio=9, heads=3, dtype="float16")
    run.row("fail", reason="D", bound_ratio=2e5).row("crash", reason="E").row()
    answer = in_browser(
        html_page(merge([run.read()])),
        """
        const shown = () => [...document.querySelectorAll("#cases tbody tr")]
            .filter((row) => row.offsetHeight).map((row) => row.lastChild.textContent).join("");
        const click = (column) => (document.querySelectorAll("#cases th button")[column].click(), shown());
        const type = (text) => {
            const input = document.querySelector("#cases input");
            input.value = text;
            input.dispatchEvent(new Event("input"));
            return `${shown()} ${document.querySelector("#cases output").value}`;
        };
        const queries = ["float16", "HEADS=3", "float16 heads=3", "[(", ""];
        return [shown(), click(3), click(3), click(1), ...queries.map(type)];
        """,
    )
    assert answer[:4] == ["ABCDE", "ECADB", "BDACE", "EABCD"]
    assert answer[4:] == ["BC 2 of 5", "AC 2 of 5", "C 1 of 5", " 0 of 5", "EABCD 5 of 5"]


def test_nothing_overflows_a_phone(hostile_runs, in_browser):
    # Headless windows have a least width, so the page is laid out in a frame.
    page = (
        f'<body><iframe width="360" srcdoc="{html.escape(html_page(merge(hostile_runs)))}"></iframe></body>'
    )
    measure = """
        addEventListener("load", () => {
            const root = frames[0].document.documentElement;
            const answer = [root.scrollWidth - root.clientWidth, root.querySelectorAll("section").length];
            document.body.dataset.answer = JSON.stringify(answer);
        });
    """
    assert in_browser(page, measure) == [0, 8]
