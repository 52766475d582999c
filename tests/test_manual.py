"""The manual and the examples run, on a tiny model, and name all that is public. test_book.py covers the book."""

import dataclasses
import re
import runpy

import huggingface_hub
import pytest
import tiny

import minigen
from tests.server.test_server import serving
from tests.test_book import ROOT, anchors, each, links

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]
WITH_CODE = [page for page in PAGES if "```python" in page.read_text() and page.name != "tour.md"]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))
SECTIONS = dict(
    re.findall(r"^## `?([\w ]+)`?\n(.*?)(?=^## |\Z)", (ROOT / "docs/reference.md").read_text(), re.M | re.S)
)


@pytest.fixture
def any_model(tmp_path, monkeypatch):
    """Whatever is asked for, this one is loaded."""
    folder, load = tiny.write_model(tmp_path, max_position_embeddings=8192), minigen.load
    monkeypatch.setattr(minigen, "load", lambda _, **options: load(folder, **options))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name: folder / name)
    return folder


@each(WITH_CODE)
def test_each_block_of_python_runs(path, any_model, monkeypatch):
    """Those of a page share their variables."""
    variables = {"__name__": __name__}
    for block in re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL):
        if "mlx_lm" in block:
            mlx_lm = pytest.importorskip("mlx_lm")
            monkeypatch.setattr(mlx_lm, "load", lambda _: mlx_lm.utils.load(any_model))  # noqa: B023
        if "import OpenAI" in block:
            with serving(minigen.load(any_model)) as client:
                exec(
                    block.replace("http://127.0.0.1:8080/v1", str(client.base_url)).replace("unused", "secret"),
                    variables,
                )
        else:
            exec(block, variables)


@each(EXAMPLES)
@pytest.mark.usefixtures("any_model")
@pytest.mark.heavy
def test_each_example_runs_and_is_listed(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out and (path, "") in links(ROOT / "examples/README.md")


@each(PAGES)
def test_links_lead_somewhere(path):
    for target, anchor in links(path):
        assert target.exists() and (not anchor or anchor in anchors(target)), (target, anchor)


@pytest.mark.parametrize("name", minigen.__all__)
def test_each_public_name_has_an_entry(name):
    assert name in SECTIONS or re.search(rf"^\| `{name}[`(]", "".join(SECTIONS.values()), re.MULTILINE)


def test_each_public_member_has_an_entry(engine):
    stream, constraint = engine.stream("Hello."), minigen.Regex("a")
    members = {
        "Engine": dir(engine),
        "Stream": dir(stream),
        "Constraint": dir(constraint) + dir(minigen.JsonSchema({})),
        "Guide": dir(constraint.compile(engine.vocabulary)),
        "Vocabulary": dir(engine.vocabulary),
        "Result": dir(engine.generate("Hello.", max_tokens=1)),
        "Request": [field.name for field in dataclasses.fields(minigen.Request)],
        "ToolCall": minigen.ToolCall._fields,
        "Job": re.findall(r"`(\w+)`", minigen.Job.__doc__),
        "load": minigen.load.__kwdefaults__,
    }
    for section, names in members.items():
        assert [name for name in names if name[0] != "_" and not re.search(rf"`{name}[`(]", SECTIONS[section])] == []


def test_each_logger_and_variable_is_named():
    source = "".join(path.read_text() for path in ROOT.glob("minigen/**/*.py"))
    assert all(f'"{name}"' in SECTIONS["Logging"] for name in re.findall(r"getLogger\(\W?(\w+)", source))
    for name in re.findall(r'environ\.\w+\("(\w+)"', source):
        assert f"`{name}" in SECTIONS["Environment variables"]
