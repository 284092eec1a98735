"""The manual's examples run, its links and paths resolve, and its generated pages are current.

The examples of a page run in order, in one namespace and one empty folder: each `python` block,
and each line of an `sh` block that calls one of our tools or `sed`. A comment may precede a block:

    <!-- file: in.mlir -->          the block is written to that file instead
    <!-- not run: the reason -->    the block need only be valid Python
    <!-- prints -->                 the block quotes the output of the example before it
    <!-- excerpt: stages/*.mlir --> the block quotes the one file that the pattern matches

The lines of a quotation must appear in its source in order. A line may leave out its start, its
end and any spaces, and `...` stands for any text, within one line of the source. A line that is
indented by `WRAPPED` spaces more than the line before continues that one.
"""

import ast
import contextlib
import copy
import functools
import inspect
import io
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
COMMAND = re.compile(r"remelt-opt |sed |remelt (?!demo|doctor)")  # those two have their own tests
MARK = re.compile(r"<!-- (file|not run|prints|excerpt)(?:: (.+?))? -->")
WRAPPED = 4


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page):
    """Each fenced block, and what the comment above it says."""
    found = tokens(page)
    for before, token in zip([found[0], *found], found, strict=False):
        if token.type == "fence":
            comment = before.content if before.type == "html_block" else ""
            yield token, dict(MARK.findall(comment))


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


def quoted_lines(quotation):
    lines, depth = [], 0
    for line in quotation.splitlines():
        indent = len(line) - len(line.lstrip())
        if lines and indent >= depth + WRAPPED:
            lines[-1] += line
        else:
            lines.append(line)
            depth = indent
    return [line for line in lines if line.strip() not in ("", "...")]


def first_misquoted(quotation, source):
    """The first line of `quotation` that does not come next in `source`, if there is one."""
    remaining = (line.replace(" ", "") for line in source.splitlines())
    for line in quoted_lines(quotation):
        pattern = ".*".join(map(re.escape, line.replace(" ", "").split("...")))
        if not any(re.search(pattern, candidate) for candidate in remaining):
            return line
    return None


@pytest.mark.parametrize(
    ("quotation", "misquoted"),
    [
        ("a = f(...)\n...\nc", None),
        ("a = f(x,\n    y)", None),
        ("c\nb = 2", "b = 2"),
        ("a = g(...)", "a = g(...)"),
        ("a = ... 2", "a = ... 2"),
    ],
)
def test_a_quotation_keeps_the_words_and_order_of_its_source(quotation, misquoted):
    assert first_misquoted(quotation, "a = f(x, y)\nb = 2\nc = 3") == misquoted


def run_python(page, block, marks, namespace):
    # The blank lines make a traceback show the page's own.
    code = compile("\n" * (block.map[0] + 1) + block.content, str(page), "exec")
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if "not run" not in marks:
            exec(code, namespace)
    return output.getvalue()


def run_command(line):
    shell = ["bash", "-o", "pipefail", "-c", line]
    done = subprocess.run(shell, input="", capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, f"{line}\n{done.stderr}"
    return done.stdout + done.stderr


def check_quotation(block, source):
    line = first_misquoted(block.content, source)
    assert line is None, f"the block at line {block.map[0] + 1} has\n{line}\nunlike\n{source}"


@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=name_of)
def test_examples_run(page, namespace):
    output = ""
    for block, marks in blocks(page):
        if "file" in marks:
            Path(marks["file"]).write_text(block.content, encoding="utf-8")
        elif "prints" in marks:
            check_quotation(block, output)
        elif "excerpt" in marks:
            (path,) = Path().glob(marks["excerpt"])
            check_quotation(block, path.read_text(encoding="utf-8"))
        elif block.info == "python":
            output = run_python(page, block, marks, namespace)
        elif "not run" not in marks:
            output = "".join(map(run_command, commands(block)))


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


def cited_paths(page):
    """What its code names: paths in our folders, other paths of Python files, and sweeps."""
    packages = [path.parent.name for path in ROOT.glob("*/__init__.py")]
    folders = "|".join([*packages, "benchmarks", "docs", "examples", "lit_tests", "test"])
    for token in tokens(page):
        spans = [child for child in token.children or () if child.type == "code_inline"]
        for code in [token] if token.info == "sh" else spans:
            yield from re.findall(rf"(?<![\w./-])(?:{folders})/[\w./-]*", code.content)
            yield from re.findall(r"^\w+/[\w/]+\.py$", code.content)
            for name in re.findall(r"-m sweeps\.(\w+)", code.content):
                yield f"test/sweeps/{name}.py"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_cited_paths_exist(page):
    assert sorted({path for path in cited_paths(page) if not (ROOT / path).exists()}) == []


def imported_names(page):
    namespace = {}
    for block, _ in blocks(page):
        statements = ast.parse(block.content).body if block.info == "python" else []
        imports = [each for each in statements if isinstance(each, ast.Import | ast.ImportFrom)]
        exec(compile(ast.Module(imports, []), str(page), "exec"), namespace)
    return namespace


def listed_names(page):
    """The code in the first column of its tables."""
    found = tokens(page)
    cells = (found[i + 2] for i, token in enumerate(found) if token.type == "tr_open")
    return [span.content for cell in cells for span in cell.children if span.type == "code_inline"]


def exists(listed, namespace):
    """Whether `a.b.c(x, y)` names something, whose first parameters are `x` and `y`."""
    path, _, arguments = listed.partition("(")
    *parents, name = path.split(".")
    owner = functools.reduce(getattr, parents, types.SimpleNamespace(**namespace))
    if not hasattr(owner, name):  # it may yet be a field without a default
        return any(name in inspect.get_annotations(base) for base in getattr(owner, "__mro__", ()))
    if not arguments:
        return True
    given = re.findall(r"\w+", arguments)
    parameters = [p for p in inspect.signature(getattr(owner, name)).parameters if p != "self"]
    return parameters[: len(given)] == given


def test_the_graph_api_lists_names_that_exist():
    page = ROOT / "docs/graph-api.md"
    namespace, names = imported_names(page), listed_names(page)
    assert "Graph.users()" in names
    assert [name for name in names if not exists(name, namespace)] == []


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
