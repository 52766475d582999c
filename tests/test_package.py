import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import minigen

ROOT = Path(__file__).parent.parent
LAYERS = ["core", "errors", "blas", "device", "files", "model", "models", "text", "automata", "schema", "constraint"]
LAYERS += ["engine", "server", "cli", "__main__"]
OUTSIDE = {"mlx", "huggingface_hub", "tokenizers", "jinja2", "tqdm", *sys.stdlib_module_names}
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_one_way():
    for path in set(ROOT.glob("minigen/**/*.py")) - {ROOT / "minigen/__init__.py"}:
        layer = path.relative_to(ROOT / "minigen").parts[0].removesuffix(".py")
        allowed = set(LAYERS[: LAYERS.index(layer) + 1]) - ({"model"} if layer in ("text", "constraint") else set())
        for package, *inner in imports(path):
            assert set(inner[:1]) <= allowed if package == "minigen" else package in OUTSIDE, (path, package, inner)


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import minigen.cli; minigen.cli._parser().format_help()", {"mlx", "minigen.model", "tokenizers"}),
        ("from minigen import *", {"minigen.server", "minigen.cli", "torch", "transformers", "mlx_lm"}),
    ],
)
def test_what_is_not_loaded(code, absent):
    loaded = subprocess.check_output([sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True)
    assert absent.isdisjoint(loaded.split())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_in_the_docs_run(page, smollm, monkeypatch):
    """They run on the smaller model, in order, sharing their variables."""
    monkeypatch.setattr(minigen, "load", lambda *_, **__: smollm)
    monkeypatch.chdir(ROOT)
    variables = {"__name__": __name__}
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        if "mlx_lm" in example:
            pytest.importorskip("mlx_lm")
        if "import OpenAI" in example:
            from tests.server.test_server import serving

            with serving(smollm) as client:
                exec(
                    example.replace("http://127.0.0.1:8080/v1", str(client.base_url)).replace("unused", "secret"),
                    variables,
                )
        else:
            exec(example.replace("360M", "135M"), variables)
