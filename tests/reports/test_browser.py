"""The HTML report in Chromium, on a desktop, on a phone and by keyboard."""

import csv
import shutil
from collections import Counter
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from rope_bench._reports.exports import write_exports
from rope_bench._reports.html import html_page
from rope_bench._reports.merged import Merged
from rope_bench._reports.text import printable
from rope_bench._results.reading import read_run

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
SCREENS = {"desktop": (1280, 720), "window": (820, 720), "phone": (390, 844)}
STORED = Path(__file__).parents[2] / "results/conformance/h200-flashinfer.jsonl.xz"
CPU, GPU = "AMD EPYC 9654 96-Core", "NVIDIA H100 80GB HBM3"

pytestmark = pytest.mark.skipif(not BROWSER, reason="needs Chromium on the PATH")
on_both_screens = pytest.mark.parametrize("screen", ["desktop", "phone"])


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
    verify.row("error", "rope-2.1", reason="D", grid="empty sequence", seq=0)
    verify.row(
        "crash",
        "rope-2.1",
        reason="E",
        grid="empty",
        head_dim=64,
        pairing="adjacent",
        output_pairing="adjacent",
    )
    verify.finding("rope-2", count=3)
    cpu, gpu = results("perf", CPU), results("perf", GPU)
    for seq in range(2, 14):
        cpu.timing(12345, "a_kernel.py:rope", copy_us=12000, seq=seq)
        gpu.timing(123, "a_kernel.py:rope", copy_us=61, noisy=True, seq=seq)
    timed = [run.timing(time, "a_kernel.py:rope", seq=1).read() for run, time in ((cpu, 2), (gpu, 3))]
    unshared = [timed[0], results("perf", GPU).timing(5, seq=99).read()]
    rivals = [read_run(STORED.parents[1] / "h100-perf-fused.jsonl.xz")]
    pages = {"verify": [verify.read()], "perf": timed, "unshared": unshared, "rivals": rivals}
    for name, runs in pages.items():
        (folder / f"{name}.html").write_text(html_page(Merged(runs)), encoding="utf-8")
    write_exports(Merged([read_run(STORED)]), html=folder / "stored.html", csv=folder / "stored.csv")
    return folder


@pytest.fixture(scope="module")
def failing_in_csv(reports):
    with (reports / "stored.csv").open(encoding="utf-8") as file:
        return [row for row in csv.DictReader(file) if row["status"] not in ("pass", "unsupported")]


@pytest.fixture
def visit(tab, reports):
    """Opens a report, and afterwards checks that its script ran without an error."""
    errors = []

    def on_error(error):
        errors.append(error)

    def go(name, screen="desktop"):
        tab.set_viewport_size(dict(zip(("width", "height"), SCREENS[screen], strict=True)))
        tab.goto("about:blank")
        tab.goto((reports / f"{name}.html").as_uri())
        return tab

    tab.on("pageerror", on_error)
    yield go
    tab.remove_listener("pageerror", on_error)
    assert not errors


def shown(page):
    """The failing cases, by their one-letter reasons."""
    return "".join(page.locator("#cases tbody tr:visible td:nth-child(6)").all_text_contents())


def count_for(page, words):
    page.get_by_role("searchbox").fill(words)
    return int(page.locator("#cases output").text_content().split()[0].replace(",", ""))


def cut_off(page):
    """What reaches past the screen. Only the feature matrix, with a column for each kernel, may scroll."""
    page.locator("details").evaluate_all("all => all.forEach((part) => (part.open = true))")
    return page.locator("html, main :is(td:not(.matrix *), li, dd, h1, h3, p, pre, svg)").evaluate_all(
        """all => all
            .filter((part) => {
                const card = part.closest(".card")?.getBoundingClientRect().right ?? innerWidth;
                const spills = part.tagName === "TD" && part.scrollWidth > part.clientWidth + 1;
                return spills || Math.max(part.scrollWidth, part.getBoundingClientRect().right) > card;
            })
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
def test_the_choice_among_real_rivals_is_a_table_that_fits(visit, screen):
    page = visit("rivals", screen)
    row = (
        page.get_by_role("region", name="Which to take").get_by_role("row", name="decoding: rope + fp8").first
    )
    assert row.get_by_role("cell").all_inner_texts()[1:3] == ["cuda", "triton"]
    assert "`" not in page.locator("main").inner_text() and cut_off(page) == []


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


@pytest.mark.parametrize("screen", SCREENS)
@pytest.mark.parametrize("name", ["stored", "perf"])
def test_nothing_is_cut_off(visit, name, screen):
    assert cut_off(visit(name, screen)) == []


def test_users_text_stays_text_and_fits_a_phone(visit, reports, hostile_runs, hostile):
    (reports / "hostile.html").write_text(html_page(Merged(hostile_runs)), encoding="utf-8")
    page = visit("hostile", "phone")
    assert cut_off(page) == []
    assert shown(page) == 3 * printable(hostile)
    assert count_for(page, f"kernel={printable(hostile)} raised") == 1
    assert page.locator("img").count() == 0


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


@on_both_screens
def test_the_first_screen_says_which_device_is_faster(visit, screen):
    page = visit("perf", screen)
    for sentence in (
        f"For decoding, {CPU} is 1.50 times as fast as {GPU}.",
        f"For prefill, {GPU} is 100 times as fast as {CPU}.",
        "26 of 26 timed cases passed",
    ):
        expect(page.get_by_text(sentence)).to_be_in_viewport(ratio=1)


def test_devices_that_share_no_workload_are_said_to(visit):
    page = visit("unshared")
    expect(page.get_by_text(f"{CPU} and {GPU} cannot be compared.")).to_be_in_viewport(ratio=1)
    expect(page.locator("#hardware")).to_contain_text("No workload was timed on more than one device.")
    expect(page.locator("#untested")).to_contain_text(f"timed only on {CPU}1 workload of decoding")


def test_the_hardware_table_draws_speed_under_headings_that_stay(visit):
    section = visit("perf").locator("#hardware")
    expect(section).to_contain_text(f"The baseline is the fastest kernel on {CPU}:")
    last = section.locator("tbody").last
    expect(last.locator("td:has(.bar)")).to_have_text(["baseline", "100×"])
    assert last.locator(".bar").evaluate_all(
        "all => all.map((bar) => +bar.style.getPropertyValue('--share'))"
    ) == [0.01, 1]
    last.scroll_into_view_if_needed()
    expect(section.locator("tbody").first).not_to_be_in_viewport()
    expect(section.get_by_role("columnheader", name="time µs")).to_be_in_viewport(ratio=1)


def test_on_a_phone_each_number_is_under_its_heading(visit):
    cells = visit("perf", "phone").locator("#hardware tbody:last-child tr:last-child .number:visible")
    headings = cells.evaluate_all("all => all.map((cell) => getComputedStyle(cell, '::before').content)")
    assert headings == ['"time µs"', '"speed ÷ baseline"', '"GB/s"', '"of its copy speed"']


def test_every_offered_value_counts_as_the_csv_does(visit, failing_in_csv):
    page = visit("stored")
    found = page.locator("#cases select").evaluate_all(
        """menus => Object.fromEntries(menus.map(({ name, options }) => [
            name, Object.fromEntries([...options].slice(1).map(({ value, text }) => [value, text]))
        ]))"""
    )
    assert {"kernel", "cause", "grid", "dtype", "pairing", "positions", "inplace", "base"} < set(found)
    for name in found.keys() - {"result"}:
        values = (row["backend" if name == "kernel" else name] for row in failing_in_csv)
        counts = Counter(value.lower() if value in ("True", "False") else value for value in values)
        assert found[name] == {value: f"{value or 'empty'} ({count})" for value, count in counts.items()}
        if name in ("kernel", "cause", "grid", "pairing", "positions", "scaling_parameters"):
            chosen = page.locator(f"select[name={name}]").evaluate(
                """menu => [...menu.options].map((option) => {
                    option.selected = true;
                    menu.dispatchEvent(new Event("change"));
                    return [option.value, parseInt(document.querySelector("output").value)];
                }).slice(1)"""
            )
            assert dict(chosen) == counts
            count_for(page, "")


def test_typed_words_count_as_the_csv_does(visit, failing_in_csv):
    page, last = visit("stored"), failing_in_csv[-1]
    for words, settings in {
        "half": {"pairing": "half"},
        "scattered": {"positions": "scattered"},
        f"grid={last['grid']} half": {"grid": last["grid"], "pairing": "half"},
        "status=error": {"status": "error"},
        f"case={last['case']}": {"case": last["case"]},
    }.items():
        assert count_for(page, words) == sum(settings.items() <= row.items() for row in failing_in_csv) > 0
    expect(page.locator("#cases tbody")).to_contain_text(last["case"])
    count_for(page, "")
    page.get_by_role("button", name="Show more").click()
    expect(page.locator("#cases tbody tr")).to_have_count(len(failing_in_csv))


def test_the_filter_says_how_it_read_each_word(visit):
    page, found = visit("verify"), {}
    expected = {
        "half": ("ABCD", "pairing is half"),
        "scattered": ("", "the reason contains “scattered”, as no column has that value"),
        "grid=empty sequence": ("D", "grid is empty sequence"),
        "grid=empty crashed": ("E", "grid is empty; result is crashed"),
        "float16 HEADS=3": ("C", "dtype is float16; heads is 3"),
        "64": ("E", "head_dim is 64"),
        "32": ("ABCDE", "heads is 32 (1), or head_dim is 32 (4), or rotary_dim is 32 (5)"),
        "dtype=bf16": ("", "No failing case has dtype=bf16. They have: bfloat16, float16, float32."),
        "inplace=False base=10000": ("ACDE", "inplace is false; base is 10000.0"),
        "cause= rope-2": ("BC", "cause is empty; kernel is rope-2"),
        "b": ("B", "the reason contains “b”, as no column has that value"),
        "": ("ABCDE", ""),
    }
    for words in expected:
        assert count_for(page, words) == len(shown(page))
        found[words] = shown(page), "; ".join(page.locator(".readings li").all_text_contents())
    assert found == expected


def test_an_output_that_is_not_finite_reads_the_same_everywhere(visit):
    page = visit("verify")
    for row in (page.locator("#errors tr", has_text="float160 of 2"), page.locator("#cases tbody tr").nth(1)):
        expect(row.get_by_text("nan or inf")).to_have_count(2)


def test_back_keeps_the_filter_and_the_order(visit, reports):
    page = visit("verify")
    page.get_by_label("dtype").first.select_option("float16")
    page.get_by_role("button", name="error ÷ bound").click()
    page.get_by_role("link", name="Findings").click()
    page.wait_for_function("() => location.hash && history.state")  # the new entry gets it a moment later
    page.goto((reports / "perf.html").as_uri())
    page.go_back()
    expect(page.get_by_role("searchbox")).to_have_value("dtype=float16")
    expect(page.locator("[aria-sort=ascending]")).to_have_text("error ÷ bound")
    assert shown(page) == "CB"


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
