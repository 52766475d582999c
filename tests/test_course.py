"""The course as a whole. The tests of its steps are in course/, and run with `python -m pytest course --solution`."""

import ast
import importlib.util
import re
import subprocess
import sys

import make_starter
import pytest
import tiny

import minigen
from minigen.models import hub

SOLUTION = make_starter.COURSE / "solution.py"
PATTERNS = [r" \d{4}", "(ha)+!", r"[A-Z][a-z]{2,5}( [a-z]+)?\.", r"\w+@\w+\.(com|org)", "(yes|no|)", r"-?\d+(\.\d\d)?"]
PATTERNS += ["é{2}|山+", r"[-\s\]]{1,3}x", r"(?:ab|a)*b{2,}", r'\{"a": (true|false)\}\n']
PATTERNS += [r'"[^"\\\x00-\x1f]*"', "a.{1,2}", r"\D\W?\S", r"[^\W\d]+"]


@pytest.fixture(scope="module")
def solution():
    spec = importlib.util.spec_from_file_location("solution", SOLUTION)
    sys.modules["solution"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_the_starter_is_the_solution_without_the_learner_s_functions():
    """A learner's own bodies make no difference."""
    ours, theirs = (make_starter.blanked(path.read_text()) for path in (make_starter.COURSE / "starter.py", SOLUTION))
    given = [ast.dump(node) for node in ast.parse(ours).body]
    assert all(ast.dump(node) in given for node in ast.parse(theirs).body), "run tools/make_starter.py"
    assert set(re.findall(r'NotImplementedError\("step (\d)', theirs)) == set("123456789")


def test_the_solution_stands_alone():
    source = SOLUTION.read_text()
    imported = set(re.findall(r"^\s*(?:import|from) (\w+)", source, re.MULTILINE))
    assert imported - sys.stdlib_module_names == {"mlx", "tokenizers"}
    assert "mx.fast" not in source


@pytest.mark.parametrize("pattern", PATTERNS)
def test_it_allows_the_texts_that_minigen_does(solution, folder, engine, pattern):
    model, dfa = solution.load(folder), solution.compile_dfa([solution.parse(pattern)])
    rows = solution.token_table(dfa, model.vocabulary, model.end_tokens).tolist()
    guide = minigen.Regex(pattern).compile(engine.vocabulary)
    pairs = [(dfa.starts[0], guide.start)]
    for state, theirs in pairs:
        assert [following != solution.DEAD for following in rows[state]] == guide.mask(theirs).tolist()
        for token, following in enumerate(rows[state]):
            if (
                following
                and model.vocabulary[token]
                and (pair := (following, guide.advance(theirs, token))) not in pairs
            ):
                pairs.append(pair)


@pytest.mark.parametrize(
    "pattern", ["[^é]", "[^]a]", "^a", "a$", r"a\b", "(?=a)a", "(?i)a", "a*?", "a{,2}", "[é]", r"(a)\1", r"\xe9"]
)
def test_it_refuses_other_syntax_by_name(solution, pattern):
    with pytest.raises(ValueError, match="this engine has no '.*', at column"):
        solution.parse(pattern)


@pytest.mark.parametrize(
    "settings",
    [{"model_type": "qwen2"}, {"attention_bias": True}, {"rope_scaling": {"factor": 2}}, {"hidden_act": "gelu"}],
)
def test_it_refuses_other_models_by_name(solution, tmp_path, settings):
    with pytest.raises(ValueError, match=f"has {min(settings)} = "):
        solution.load(tiny.write_model(tmp_path, **settings))


def test_the_command(folder):
    def run(*arguments):
        return subprocess.run([sys.executable, SOLUTION, *arguments], capture_output=True, text=True)

    assert re.fullmatch(r" \d{4}\n", run(folder, "It ended in", r" \d{4}").stdout)
    assert run(folder, "It ended in", "x{40}").stderr == "error: a match needs 40 tokens, but max_tokens is 32\n"


def test_it_gives_minigen_s_greedy_tokens_on_a_real_model(solution, smollm):
    model = solution.load(hub.locate("HuggingFaceTB/SmolLM2-135M-Instruct"))
    requests = [solution.Request(model.encode(text), max_tokens=8) for text in ("Once upon a time", "def main(")]
    solution.generate(model, solution.compile_dfa([]), requests)
    for request in requests:
        assert request.answer == smollm.generate(request.prompt, max_tokens=8).tokens


@pytest.mark.parametrize("step", range(1, 10))
def test_a_demo_needs_no_later_step_and_does_need_its_own(folder, tmp_path, capsys, monkeypatch, step):
    monkeypatch.syspath_prepend(make_starter.COURSE)
    demos = importlib.import_module("demos")

    def run(first_unwritten):
        (tmp_path / f"{first_unwritten}.py").write_text(make_starter.blanked(SOLUTION.read_text(), first_unwritten))
        mine = demos.imported(tmp_path / f"{first_unwritten}.py")
        if step == 9:  # the tiny vocabulary spells keys letter by letter
            request = mine.Request
            mine.Request = lambda prompt, state, max_tokens: request(prompt, state, 2 * max_tokens + 10)
        demos.DEMOS[step - 1](mine, folder, "the end")

    run(step + 1)
    assert capsys.readouterr().out.count("\n") > 2
    with pytest.raises(NotImplementedError, match=f"step {step}"):
        run(step)
