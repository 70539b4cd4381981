import html
import re

from rope_bench._reports.html import CASES_SHOWN, html_page
from rope_bench._reports.merged import Merged
from rope_bench._reports.text import printable


def test_every_section_in_order_offline_with_users_text_as_text(hostile_runs, hostile):
    page = html_page(Merged(hostile_runs))
    sections = "findings errors position bandwidth hardware untested features environment cases"
    assert re.findall(r'<section id="(\w+)"', page) == sections.split()
    assert page.count("<svg") == 3
    assert "a plain copy<" in page
    assert not re.search(r'<(img|link)|\b(src|href)="[^#]|url\([^#]|@import', page)
    assert page.count("</script>") == 1
    assert page.count("=1+1") == html.unescape(page).count(printable(hostile)) > 20
    ids = re.findall(r' id="([^"]*)"', page)
    assert len(ids) == len(set(ids))


def test_the_feature_matrix(results):
    run = results().row("pass", "a", inplace=True).row("fail", "a", inplace=True).row("pass", "b")
    text = " ".join(re.sub("<[^>]*>", " ", html_page(Merged([run.read()]))).split())
    assert "option a b in place 1 of 2 –" in text


def test_a_large_run_stays_small_and_keeps_its_rare_failures(results):
    run = results()
    for seq in range(3000):
        run.row("fail", seq=seq, cause="pairing", reason="wrong " * 20)
    page = html_page(Merged([run.row("crash", reason="the one crash").read()]))
    assert f"{CASES_SHOWN} of 3,001" in page
    assert "the one crash" in page
    assert len(page) < 400_000
