"""The manual's links lead somewhere, and its figures are current."""

import re
import runpy
from pathlib import Path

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
            r"\b(?:docs|reference)/[\w-]+\.md(?:#[\w-]+)?", source.read_text(encoding="utf-8")
        )
    ]
    assert named and [(source, link) for source, link in named if not leads_somewhere(link, ROOT)] == []


def test_the_figures_are_those_of_the_published_runs():
    for page in PAGES:
        assert FIGURES["regenerated"](page) == page.read_text(encoding="utf-8"), "run python docs/figures.py"


def test_the_published_runs_are_small_and_each_is_cited():
    cited = {(page.parent / link).resolve() for page in PAGES for link in links(page)}
    runs = [path for path in ROOT.glob("results/**/*.jsonl*") if not path.name.startswith("run-")]
    assert [path.name for path in runs if path not in cited] == []
    assert 0 < sum(path.stat().st_size for path in runs) <= 4e6
