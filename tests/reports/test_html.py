import html
import re

from rope_bench._reports import failing_cases
from rope_bench._reports.html import html_page
from rope_bench._reports.markdown import markdown_summary
from rope_bench._reports.merged import Merged
from rope_bench._reports.text import printable


def test_every_section_in_order_offline_with_users_text_as_text(hostile_runs, hostile):
    page = html_page(Merged(hostile_runs))
    sections = "hardware findings errors position bandwidth untested features environment cases"
    assert re.findall(r'<section id="(\w+)"', page) == sections.split()
    assert page.count("<svg") == 3
    assert "a plain copy<" in page
    assert not re.search(r'<(img|link)|\b(src|href)="[^#]|url\([^#]|@import', page)
    assert page.count("</script>") == 2
    page = re.sub('<script type="application/json">.*', "", page)  # the browser's tests read this part
    assert page.count("=1+1") == html.unescape(page).count(printable(hostile)) > 20
    ids = re.findall(r' id="([^"]*)"', page)
    assert len(ids) == len(set(ids))


def test_the_feature_matrix(results):
    run = results().row("pass", "a", inplace=True).row("fail", "a", inplace=True).row("pass", "b")
    text = " ".join(re.sub("<[^>]*>", " ", html_page(Merged([run.read()]))).split())
    assert "option a b in place 1 of 2 –" in text


def test_a_large_run_stays_small_and_keeps_its_rare_failures(results, monkeypatch):
    monkeypatch.setattr(failing_cases, "CASES_HELD", 500)
    run = results()
    for seq in range(1000):
        run.row("fail", seq=seq, cause="pairing", reason=f"{seq} elements are wrong")
    page = html_page(Merged([run.row("crash", reason="the one crash").read()]))
    assert "500 of 1,001" in page
    assert "the one crash" in page
    assert len(page) < 200_000


def test_our_code_is_set_as_code_and_a_users_backticks_stay(results):
    run = results().backend("`mine`", not_tested={"outside its `when`": ["float16"]}).row("fail", "`mine`")
    merged = Merged([run.finding("`mine`", summary="it takes no `out`, and `<b>`, in `a < b`").read()])
    page, markdown = html_page(merged), markdown_summary(merged)
    assert "no <code>out</code>, and `&lt;b&gt;`, in <code>a &lt; b</code>" in page
    assert "<code>when</code>" in page and "<b>`mine` FAILED" in page
    assert r"no `out`, and \`\<b\>\`, in `a < b`" in markdown and "kernel's `when`" in markdown


def test_marks_at_one_place_make_no_chart(results):
    verify = results().row(source="angles", max_position=40).read()
    perf = results("perf").timing(100, "a").timing(200, "b").read()
    page = html_page(Merged([verify, perf]))
    assert "<svg" not in page and "One mark for each" not in page and 'id="position"' not in page
