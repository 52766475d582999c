"""The book says only what the code does. In its pages, a block of Python is one of these:

- an excerpt, if it starts with "# From PATH";
- an exercise, if it has a line "# Check". A stub comes before that line, and the next block is a solution;
- or else an example. What it prints is the next block, of text. A page's examples share their variables.

`python tools/figures.py` draws the pictures.
"""

import ast
import contextlib
import functools
import html
import io
import os
import random
import re
import textwrap
from pathlib import Path
from unittest import mock

import figures
import pytest

import minigen
from minigen.core import load as core_load
from minigen.models import hub

ROOT = Path(__file__).resolve().parent.parent
CHAPTERS = sorted(ROOT.glob("docs/tour/*.md"))
PART_ONE = CHAPTERS[:9]
CORE = CHAPTERS[9]
PAGES = [ROOT / "docs/tour.md", *CHAPTERS, ROOT / "docs/glossary.md", ROOT / "docs/contributing.md"]
PAGES += [ROOT / "course/README.md"]
PICTURES = sorted(ROOT.glob("docs/tour/pictures/*.dot"))
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
EXCERPT = re.compile(r"# From (\S+)\n(.*)", re.DOTALL)
CHECK = "# Check\n"


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def prose(page):
    return BLOCK.sub("", page.read_text())


def links(page):
    """Each link to a file of the project, as (path, anchor)."""
    text = re.sub(r"`[^`]*`", "code", prose(page))
    targets = [target.partition("#") for target in re.findall(r"\]\((?!https://)([^)]+)\)", text)]
    return [((page.parent / name).resolve() if name else page, anchor) for name, _, anchor in targets]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def printed(code, variables):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(code, variables)
    return "".join(line.rstrip() + "\n" for line in output.getvalue().splitlines())


@pytest.fixture(scope="module")
def loading_once():
    """Each chapter loads the model for itself. Here they share it, unless they ask for other kernels."""
    load = minigen.load
    for_kernels = functools.cache(lambda _: functools.cache(load))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(minigen, "load", lambda *args, **kw: for_kernels(os.getenv("MINIGEN_KERNELS"))(*args, **kw))
        patch.setattr(core_load, "load", functools.cache(core_load.load))
        patch.setattr(hub, "locate", functools.cache(hub.locate))
        yield


@each(PAGES)
@pytest.mark.usefixtures("loading_once")
@mock.patch.dict(os.environ)
@pytest.mark.heavy
def test_examples_print_what_is_shown_and_exercises_can_be_solved(path):
    random.seed(0)
    variables = {"__name__": __name__}
    blocks = iter(BLOCK.findall(path.read_text()))
    for language, code in blocks:
        assert language != "text", f"no example prints {code}"
        if language != "python" or EXCERPT.match(code):
            continue
        if CHECK in code:
            stub, check = code.split(CHECK)
            exec(stub, variables)
            assert all(node.msg for node in ast.walk(ast.parse(check)) if isinstance(node, ast.Assert))
            with pytest.raises(AssertionError):
                exec(check, variables)
            _, solution = next(blocks)
            exec(solution + check, variables)
        else:
            assert ("text", printed(code, variables)) == next(blocks)


@each(PAGES)
def test_excerpts_are_in_the_code(path):
    for _, code in BLOCK.findall(path.read_text()):
        if excerpt := EXCERPT.match(code):
            source = (ROOT / excerpt[1]).read_text()
            assert any("\n" + textwrap.indent(excerpt[2], "    " * depth) in source for depth in range(6)), code


@each(PAGES)
def test_links_lead_somewhere(path):
    for target, anchor in links(path):
        assert target.exists()
        assert not anchor or anchor in anchors(target)


@each(CHAPTERS)
def test_a_chapter_is_listed_and_has_code_an_example_and_something_to_write(path):
    assert (path, "") in links(ROOT / "docs/tour.md")
    assert any(target.suffix == ".py" for target, _ in links(path))
    if path in PART_ONE:
        step = PART_ONE.index(path) + 1
        [tests] = ROOT.glob(f"course/test_{step}_*.py")
        assert all(
            part in path.read_text() for part in [f"pytest course/{tests.name}", f"demos.py {step}", "](pictures/"]
        )
    else:
        assert "```text" in path.read_text() and path.read_text().count(CHECK) == (path != CORE)


def test_the_chapter_on_the_core_links_to_every_file_of_it():
    assert set(ROOT.glob("minigen/core/*.py")) - {target for target, _ in links(CORE)} == set()


def test_pictures_that_are_made_from_the_code_are_up_to_date():
    made = figures.sources()
    assert len(made) >= 5
    for path, text in made.items():
        assert path.read_text() == text, "run tools/figures.py"


@each(PICTURES)
def test_a_drawing_shows_what_its_source_says(path):
    source, picture = path.read_text(), path.with_suffix(".svg")
    assert any((picture, "") in links(page) for page in PAGES)
    labels = re.findall(r'label="((?:\\.|[^"\\])*)"', source)
    lines = [re.sub(r"\\(.)", r"\1", line) for label in labels for line in label.split(r"\n")]
    shown = re.findall(r"<text[^>]*>(.*?)</text>", picture.read_text())
    assert {line.strip() for line in lines} == {html.unescape(line).strip() for line in shown}
