import ast
import graphlib
import inspect
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import minigen

ROOT = Path(__file__).parent.parent
SOURCES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("minigen/**/*.py")}
SOURCES = {name.removesuffix(".__init__"): path for name, path in SOURCES.items()}
FOLDERS = "core models automata masks schema constraint chat policies engine extract api server cli".split()  # noqa: SIM905
OUTSIDE = {"mlx", "tokenizers", *sys.stdlib_module_names}
OUTSIDE_THE_CORE = {"huggingface_hub", "jinja2", "tqdm", "pydantic", "pydantic_core", "typing_extensions"}

# What the manual of version 0.1 shows. For a function or a class, its parameters.
OPTIONS = "constraint max_tokens temperature top_k top_p min_p seed repetition_penalty presence_penalty"
RELEASED = {
    "load": "model revision dtype max_batch drafting prefix_cache_bytes kv_cache_bytes",
    "Request": f"prompt {OPTIONS} frequency_penalty logit_bias stop logprobs raw stop_loops",
    "Result": "text value tokens finish_reason error prompt_tokens cached_tokens steps logprobs",
    "Regex": "pattern",
    "Choice": "options",
    "JsonSchema": "schema extra_keys whitespace",
    "JsonSchema.matches": "self text",
    "JsonSchema.compile": "self vocabulary",
    "Guide.mask": "self state",
    "Guide.advance": "self state token",
    "Vocabulary.from_file": "tokenizer_json eos_ids",
    "Engine.generate": "self prompt constraint options",
    "Engine.stream": "self prompt constraint options",
    "Engine.generate_batch": "self requests",
    "Engine.submit": "self request",
    "Engine.step": "self",
    "Engine.cancel": "self job",
}


def imports(path):
    """The modules that a file imports."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in SOURCES else node.module for name in names)


def test_each_folder_imports_only_those_above_it():
    for name, path in SOURCES.items():
        folder = [*name.split("."), ""][1]
        for package, inner, *_ in ([*module.split("."), ""] for module in imports(path)):
            if package != "minigen":
                assert package in OUTSIDE or (package in OUTSIDE_THE_CORE and folder != "core"), (name, package)
            elif folder in FOLDERS and inner in FOLDERS:
                assert FOLDERS.index(inner) <= FOLDERS.index(folder), (name, inner)
            elif folder in FOLDERS:  # the public names lead to every folder, so only the last may use them
                assert folder == "cli" or (inner == "blas" and folder != "core"), (name, inner)


def test_the_tests_and_the_map_have_the_folders_of_the_package():
    for parent in ("minigen", "tests"):
        assert {path.parent.name for path in ROOT.glob(f"{parent}/*/*.py")} == set(FOLDERS)
    assert re.findall(r"^\| \[(\w+)\]", (ROOT / "docs/contributing.md").read_text(), re.MULTILINE) == FOLDERS


def test_no_modules_import_each_other_in_a_cycle():
    graph = {name: set(imports(path)) & SOURCES.keys() for name, path in SOURCES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


def test_the_server_and_the_commands_use_no_private_name_of_the_engine():
    for path in [*ROOT.glob("minigen/server/*.py"), *ROOT.glob("minigen/cli/*.py")]:
        assert not re.findall(r"\b(?:engine|job|stream)\._\w+", path.read_text()), path


def test_the_macos_workflow_runs_the_commands_of_the_readme():
    commands = re.findall(r"```sh\n(python3 -m venv .*)\n```", (ROOT / "README.md").read_text())
    workflow = (ROOT / ".github/workflows/ci.yml").read_text().partition("macos")[2]
    assert len(commands) == 3 and all(f" {command}\n" in workflow for command in commands)


def test_the_core_answers_with_the_rest_deleted(folder, engine, tmp_path):
    shutil.copytree(ROOT / "minigen/core", tmp_path / "minigen/core")
    shutil.copy(ROOT / "minigen/__init__.py", tmp_path / "minigen")
    pattern = r"[a-zé ]{20,30}: \d{2}!"
    command = [sys.executable, "-E", "-m", "minigen.core", folder, "hello", pattern]
    answer = subprocess.check_output(command, cwd=tmp_path, encoding="utf-8").removesuffix("\n")
    assert re.fullmatch(pattern, answer)
    assert answer == engine.generate("hello", raw=True, constraint=minigen.Regex(pattern)).text


@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
@pytest.mark.parametrize(
    "constraint",
    [minigen.Regex("[a-z ]{9,}"), minigen.Grammar("root ::= [a-z]{9,} root?"), minigen.JsonSchema({"minLength": 9})],
)
def test_a_public_request_runs_the_cores_step_and_table(kernels, constraint, folder, monkeypatch):
    monkeypatch.setenv("MINIGEN_KERNELS", kernels)
    called = set()

    def trace(frame, *_):
        if "/minigen/core/" in frame.f_code.co_filename:
            called.add(frame.f_code.co_qualname)

    threading.settrace(trace)
    try:
        minigen.load(folder).generate("hello", constraint=constraint, max_tokens=20)
    finally:
        threading.settrace(None)
    step = {
        f"Batch.{name}"
        for name in ["step", "admit", "start_pass", "schedule", "launch", "sample", "choose", "accept", "retire"]
    }
    assert called >= step | {"Llama.hidden_states", "apply_masks", "compile_term", "TrieLevels.run"}


def test_a_class_name_stands_for_one_thing():
    trees = [ast.parse(path.read_text()) for path in SOURCES.values()]
    names = [node.name for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    assert [name for name in names if names.count(name) > 1] == []


def test_released_names_remain():
    for name, parameters in RELEASED.items():
        found = minigen
        for part in name.split("."):
            found = getattr(found, part)
        now = inspect.signature(found).parameters
        by_position = [key for key, each in now.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
        assert set(parameters.split()) <= now.keys(), name
        assert all(before == key for before, key in zip(parameters.split(), by_position)), name
    for name in ("ConstraintError", "ModelError", "RequestError"):
        assert issubclass(getattr(minigen, name), minigen.MinigenError)
    assert all(hasattr(minigen, name) for name in [*minigen.__all__, "__version__"])


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import minigen.cli; minigen.cli._parser().format_help()", {"mlx", "minigen.models", "tokenizers"}),
        ("from minigen import *", {"minigen.server", "minigen.cli", "torch", "transformers", "mlx_lm", "pydantic"}),
    ],
)
def test_what_is_not_loaded(code, absent):
    loaded = subprocess.check_output([sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True)
    assert absent.isdisjoint(loaded.split())
