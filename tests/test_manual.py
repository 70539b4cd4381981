"""The manual's links lead somewhere, and its figures are current."""

import re
import runpy
from pathlib import Path

import pytest

import rope_bench
import rope_reference
from rope_bench._cases.case import ASSUMPTIONS, AXES, FEATURES
from rope_bench._cases.suite import builtin_suites
from rope_bench._results.records import CAUSES

ROOT = Path(__file__).resolve().parents[1]
FIGURES = runpy.run_path(ROOT / "docs" / "figures.py")
PAGES = FIGURES["PAGES"]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def links(page):
    return re.findall(r"\]\(([\w./#-]+)[) ]", prose(page))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, folder, page=None):
    file, _, anchor = link.partition("#")
    target = folder / file if file else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_links_lead_to_files_and_headings():
    found = [(page, link) for page in PAGES for link in links(page)]
    assert (
        found and [(page, link) for page, link in found if not leads_somewhere(link, page.parent, page)] == []
    )


def test_the_pages_that_the_code_names_exist():
    folders = "rope_bench", "reference", "backends", "suites", "examples", "benchmarks", "tests"
    kinds = {".py", ".toml", ".html", ".yml", ".c", ".cu", ".cuh", ".h", ".cl"}
    sources = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in kinds]
    named = [
        (source, link)
        for source in sources
        for link in re.findall(
            r"\b(?:docs|reference|backends|suites|benchmarks)/[\w-]+\.md(?:#[\w-]+)?",
            source.read_text(encoding="utf-8"),
        )
    ]
    assert named and [(source, link) for source, link in named if not leads_somewhere(link, ROOT)] == []


def test_the_figures_and_tables_are_those_of_the_runs_and_the_code():
    for page in PAGES:
        assert FIGURES["regenerated"](page) == page.read_text(encoding="utf-8"), "run python docs/figures.py"


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("api.md", [name for name in rope_bench.__all__ if not name.startswith("_")]),
        ("reference.md", rope_reference.__all__),
        ("suites.md", [*AXES, *builtin_suites()]),
        ("backends.md", FEATURES),
        ("parameters.md", ASSUMPTIONS.values()),
        ("diagnosis.md", CAUSES),
    ],
)
def test_a_page_has_every_name_of_its_topic(page, names):
    shown = re.findall(r"`([\w-]+)[`(]", prose(ROOT / "docs" / page))
    assert [name for name in names if name not in shown] == []


def test_the_index_leads_to_every_page():
    listed = {link.partition("#")[0] for link in links(ROOT / "docs" / "README.md")}
    assert {page.name for page in ROOT.glob("docs/*.md")} - listed == {"README.md"}


def test_the_published_runs_are_small_and_each_is_cited():
    cited = {(page.parent / link).resolve() for page in PAGES for link in links(page)}
    runs = [path for path in ROOT.glob("results/**/*.jsonl*") if not path.name.startswith("run-")]
    assert [path.name for path in runs if path not in cited] == []
    assert 0 < sum(path.stat().st_size for path in runs) <= 4e6
