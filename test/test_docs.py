"""The manual's examples run, its links resolve, and its generated pages are current.

The examples of a page run in order, in one namespace and one empty folder: each `python` block,
and each line of an `sh` block that calls one of our tools. A comment above a block may say

    <!-- file: in.mlir -->          the block is written to that file instead
    <!-- not run: the reason -->    the block need only be valid Python
"""

import copy
import os
import re
import runpy
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
from markdown_it import MarkdownIt

from remelt.pipelines import registry
from remelt.transforms.torch_to_melt import rules

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")])
COMMAND = re.compile(r"remelt-opt |remelt (?!demo|doctor)")  # those two have tests of their own


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page):
    """Each fenced block, and what the comment above it says."""
    found = tokens(page)
    for before, token in zip([found[0], *found], found, strict=False):
        if token.type == "fence":
            comment = before.content if before.type == "html_block" else ""
            yield token, dict(re.findall(r"<!-- (file|not run): (.+?) -->", comment))


def commands(block):
    lines = block.content.replace("\\\n", " ").splitlines() if block.info == "sh" else []
    return [line for line in lines if COMMAND.match(line)]


def has_examples(page):
    return any(block.info == "python" or commands(block) for block, _ in blocks(page))


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.fixture
def namespace(monkeypatch, tmp_path):
    """That of a new script in an empty folder. Whatever it registers with Remelt is undone."""
    script = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, script.__name__, script)
    monkeypatch.chdir(tmp_path)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    with (
        mock.patch.dict(os.environ, PATH=path),
        mock.patch.dict(registry.PIPELINES, copy.deepcopy(registry.PIPELINES)),
        mock.patch.dict(registry.PASSES),
        mock.patch.dict(rules.RULES),
    ):
        yield vars(script)


@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=name_of)
def test_examples_run(page, namespace):
    for block, marks in blocks(page):
        if "file" in marks:
            Path(marks["file"]).write_text(block.content, encoding="utf-8")
        elif block.info == "python":
            # The blank lines make a traceback show the page's own.
            code = compile("\n" * (block.map[0] + 1) + block.content, str(page), "exec")
            if "not run" not in marks:
                exec(code, namespace)
        elif "not run" not in marks:
            for line in commands(block):
                shell = ["bash", "-o", "pipefail", "-c", line]
                done = subprocess.run(shell, input="", capture_output=True, text=True, timeout=300)
                assert done.returncode == 0, f"{line}\n{done.stderr}"


def links(page):
    children = (child for token in tokens(page) for child in token.children or ())
    return [link for child in children if (link := child.attrGet("href") or child.attrGet("src"))]


def anchors(page):
    """As GitHub derives them from the headings."""
    found = tokens(page)
    titles = (found[i + 1] for i, token in enumerate(found) if token.type == "heading_open")
    texts = ("".join(child.content for child in title.children) for title in titles)
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in texts}


def destination(page, link):
    path = link.partition("#")[0]
    return (page.parent / path).resolve() if path else page.resolve()


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_resolve(page):
    def resolves(link):
        target, anchor = destination(page, link), link.partition("#")[2]
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if "://" not in link and not resolves(link)] == []


def test_the_readme_lists_every_page():
    readme = ROOT / "README.md"
    listed = {destination(readme, link) for link in links(readme)}
    assert [
        name_of(page) for page in PAGES if page != readme and page.resolve() not in listed
    ] == []


def test_generated_pages_are_current():
    pages = runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]()
    assert pages
    for name, text in pages.items():
        assert (ROOT / "docs" / name).read_text(encoding="utf-8") == text, "run `make docs`"
