"""The docs' snippets run, their links lead somewhere, and their figures are the recorded ones."""

import json
import re
import runpy

import pytest
from helpers import ROOT, python

import opkiln as ok

RENDER = ROOT / "benchmarks" / "render.py"


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "README.zh-CN.md",
        "docs/operators.md",
        "docs/bang.md",
        "docs/frameworks.md",
        "docs/writing-operators.md",
    ],
)
def test_the_snippets_run(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert snippets
    for snippet in snippets:
        exec(snippet, {})


def test_every_public_name_is_documented():
    page = (ROOT / "docs" / "operators.md").read_text()
    assert [name for name in ok.__all__ if not re.search(rf"[`.]{name}[(`]", page)] == []


def test_the_measured_figures_follow_the_recorded_results():
    done = python(str(RENDER), "--check")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "file", sorted(RENDER.with_name("results").glob("*.json")), ids=lambda file: file.name
)
def test_results_name_their_device_and_a_commit_without_local_changes(file):
    saved = json.loads(file.read_text("utf-8"))
    assert saved["device"]
    assert re.fullmatch("[0-9a-f]{7,40}", saved["commit"])


@pytest.mark.parametrize("page", ["README.md", "README.zh-CN.md"])
def test_an_edited_figure_is_written_again_and_the_prose_is_kept(page, tmp_path):
    text = (ROOT / page).read_text("utf-8") + "A sentence that is written by hand.\n"
    edited, edits = re.subn(r"(?<=\| )\d+(?= \|)", "1", text)
    assert edits
    (tmp_path / page).write_text(edited, "utf-8")
    assert runpy.run_path(RENDER)["render"](tmp_path / page) == text


def test_every_template_reaches_a_page():
    """A mistyped marker would otherwise leave its figures unchecked."""
    script = runpy.run_path(RENDER)
    parts = (script["GENERATED_PART"].findall(page.read_text("utf-8")) for page in script["PAGES"])
    used = [template for found in parts for _, template, *_ in found]
    used += [f"{page.name}.jinja" for page in script["WHOLE_PAGES"]]
    templates = RENDER.with_name("templates").glob("*.*.jinja")
    assert sorted(used) == sorted(path.name for path in templates)


def without_code(page):
    return re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    """Return the names that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    pages = [*ROOT.glob("README*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("src/**/README.md")]
    links = [
        (page, page.parent / file if file else page, anchor)
        for page in pages
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", without_code(page))
    ]
    assert links
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page, target, anchor in links
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []
