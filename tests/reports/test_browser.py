"""The HTML report in Chromium, on a desktop, on a phone and by keyboard."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from rope_bench._reports.html import html_page
from rope_bench._reports.merged import Merged

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
SCREENS = {"desktop": {"width": 1280, "height": 720}, "phone": {"width": 390, "height": 844}}

pytestmark = pytest.mark.skipif(not BROWSER, reason="needs Chromium on the PATH")
on_both_screens = pytest.mark.parametrize("screen", SCREENS)


@pytest.fixture(scope="module")
def tab():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER)
        yield browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()


@pytest.fixture(scope="module")
def reports(results_in, tmp_path_factory):
    results = results_in(folder := tmp_path_factory.mktemp("reports"))
    verify = results()
    for position, ratio, error in ((15, 0.5, 2e-7), (4095, 0.9, 4e-7), (2**31 - 1, 9e6, 7.8)):
        measured = {"max_position": position, "precision_ratio": ratio, "max_abs_error": error}
        verify.row("pass", "rope", grid="precision", source="angles", **measured)
    verify.row("fail", "rope-2", reason="A", bound_ratio=100, heads=3, dtype="bfloat16", cause="pairing")
    verify.row("fail", "rope-2", reason="B", bound_ratio="nan", heads=32, dtype="float16", inplace=True)
    verify.row("fail", "rope-2", reason="C", bound_ratio=9, heads=3, dtype="float16", layout="padded")
    verify.row("error", "rope-2.1", reason="D").row("crash", "rope-2.1", reason="E", head_dim=64)
    verify.finding("rope-2", count=3)
    timed = [
        results("perf", device).timing(time, "a_kernel.py:rope", copy_us=copy, noisy=True).read()
        for device, time, copy in (
            ("AMD EPYC 9654 96-Core", 12345, 12000),
            ("NVIDIA H100 80GB HBM3", 123, 61),
        )
    ]
    for name, runs in (("verify", [verify.read()]), ("perf", timed)):
        (folder / f"{name}.html").write_text(html_page(Merged(runs)), encoding="utf-8")
    return folder


@pytest.fixture
def visit(tab, reports):
    """Opens a report, and afterwards checks that its script ran without an error."""
    errors = []

    def on_error(error):
        errors.append(error)

    def go(name, screen="desktop"):
        tab.set_viewport_size(SCREENS[screen])
        tab.goto("about:blank")
        tab.goto((reports / f"{name}.html").as_uri())
        return tab

    tab.on("pageerror", on_error)
    yield go
    tab.remove_listener("pageerror", on_error)
    assert not errors


def shown(page):
    """The failing cases, by their one-letter reasons."""
    return "".join(page.locator("#cases tbody tr:visible td:last-child").all_text_contents())


def cut_off(page):
    """What reaches past the screen. Only the feature matrix, with a column for each kernel, may scroll."""
    page.locator("details").evaluate_all("all => all.forEach((part) => (part.open = true))")
    return page.locator("html, main :is(td:not(.matrix *), li, dd, h1, h3, p, pre, svg)").evaluate_all(
        """all => all
            .filter((part) => Math.max(part.scrollWidth, part.getBoundingClientRect().right) > innerWidth)
            .map((part) => part.textContent)"""
    )


def tab_to(page, target):
    for _ in range(40):
        page.keyboard.press("Tab")
        if target.evaluate("part => part === document.activeElement"):
            break
    expect(target).to_be_focused()
    expect(target).to_be_in_viewport()
    expect(target).to_have_css("outline-style", "solid")


@on_both_screens
def test_the_first_screen_has_each_kernel_the_choice_and_the_bound(visit, screen):
    page = visit("verify", screen)
    for text in (
        "rope passed",
        "rope-2 FAILED",
        "rope-2.1 FAILED",
        "Which to take: rope,",
        "A case passes if",
    ):
        expect(page.locator("header").get_by_text(text)).to_be_in_viewport(ratio=1)
    page.get_by_role("link", name="what was not tested").click()
    expect(page.get_by_role("heading", name="Not tested")).to_be_in_viewport()


@on_both_screens
@pytest.mark.parametrize("name", ["verify", "perf"])
def test_nothing_is_cut_off(visit, name, screen):
    assert cut_off(visit(name, screen)) == []


def test_long_names_fit_a_phone(visit, reports, hostile_runs):
    (reports / "hostile.html").write_text(html_page(Merged(hostile_runs)), encoding="utf-8")
    assert cut_off(visit("hostile", "phone")) == []


def test_a_loose_pass_is_explained_and_its_limit_is_marked(visit):
    page = visit("verify")
    expect(page.locator("#errors tr", has_text="3 of 3")).to_contain_text("7.80.50allowed by angles=float32")
    expect(page.locator("#position .lines")).to_contain_text("up to position 4,095;")
    expect(page.locator("#position .legend")).to_contain_text("rope: good up to 4,095")
    limit, point = (
        page.locator(part).evaluate(
            "part => { const box = part.getBoundingClientRect(); return box.x + box.width / 2 }"
        )
        for part in ("#position .limit", "#position use >> nth=1")
    )
    assert limit == pytest.approx(point, abs=1)


def test_the_hardware_table_names_its_baseline_and_draws_speed(visit):
    section = visit("perf").locator("#hardware")
    expect(section).to_contain_text("The baseline is the fastest kernel on AMD EPYC 9654 96-Core.")
    expect(section.locator("td:has(.bar)")).to_have_text(["baseline", "100×"])
    assert section.locator(".bar").evaluate_all(
        "all => all.map((bar) => +bar.style.getPropertyValue('--share'))"
    ) == [0.01, 1]


def test_on_a_phone_each_number_is_under_its_heading(visit):
    cells = visit("perf", "phone").locator("#hardware tr:last-child .number:visible")
    headings = cells.evaluate_all("all => all.map((cell) => getComputedStyle(cell, '::before').content)")
    assert headings == ['"time µs"', '"GB/s"', '"of copy speed"', '"speed ÷ baseline"']


def test_the_filter(visit):
    page, found = visit("verify"), {}
    expected = {
        "float16": "BC",
        "dtype=bf16": "A",
        "HEADS=3": "AC",
        "float16 heads=3": "C",
        "inplace=false": "ACDE",
        "layout=contiguous": "ABDE",
        "base=10000": "ABCDE",
        "rotary_dim=32 head_dim=64": "E",
        "rotary_dim=all": "ABCD",
        "rotary_dim=0.5": "E",
        "output_pairing=same": "ABCDE",
        "grid=grid": "ABCDE",
        "fp16": "BC",
        "raised": "D",
        "status=error": "D",
        "rope": "",
        "rope-2": "ABC",
        "kernel=rope-2.1": "DE",
        "pair": "A",
        "[(": "",
        "": "ABCDE",
    }
    for words in expected:
        page.get_by_role("searchbox").fill(words)
        found[words] = shown(page)
        assert page.locator("#cases output").text_content() == f"{len(found[words])} of 5"
    assert found == expected


def test_the_filter_and_its_rows_agree_after_back(visit, reports):
    page = visit("verify")
    page.get_by_role("searchbox").fill("float16")
    page.goto((reports / "perf.html").as_uri())
    page.go_back()
    expect(page.get_by_role("searchbox")).to_have_value("float16")
    assert shown(page) == "BC"


@on_both_screens
def test_by_keyboard_alone(visit, screen):
    page = visit("verify", screen)
    tab_to(page, page.get_by_role("button", name="Copy"))
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == "rope-bench verify"

    page = visit("verify", screen)
    tab_to(page, page.get_by_role("link", name="Failing cases"))
    page.keyboard.press("Enter")
    page.keyboard.press("Tab")
    page.keyboard.type("wrong")
    assert shown(page) == "ABC"
    tab_to(page, page.get_by_role("button", name="error ÷ bound"))
    for key, order in (("Enter", "CAB"), ("Space", "BAC")):
        page.keyboard.press(key)
        assert shown(page) == order
    tab_to(page, page.get_by_role("button", name="reason"))
    page.keyboard.press("Enter")
    assert shown(page) == "ABC"
