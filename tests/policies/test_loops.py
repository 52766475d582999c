import itertools
import json
import random
import re

import oracle
import pytest

from minigen import JsonSchema, Regex
from minigen.policies.penalties import Penalties
from tests.scripted import PROMPT, scripted, writes

STRING = {"type": "string"}
STRINGS = {"type": "array", "items": STRING}
UNIQUE = STRINGS | {"uniqueItems": True}
PHRASE = " I said so."


def streamed(engine, schema, **options):
    stream = engine.stream(PROMPT, constraint=JsonSchema(schema), **{"max_tokens": 200} | options)
    text, result = "".join(stream), stream.result
    assert text == result.text == b"".join(engine.vocabulary.tokens[token] for token in result.tokens).decode()
    assert oracle.checker(schema)(text) is None
    return result


def run(folder, schema, *values, indent=None, **options):
    """The model tries to write the first value. Drafting must make no difference."""
    script = writes(*(json.dumps(value, ensure_ascii=False, indent=indent) for value in values))
    drafted, plain = (streamed(scripted(folder, script, drafting=on), schema, **options) for on in (True, False))
    assert (drafted.value, drafted.finish_reason) == (plain.value, plain.finish_reason)
    return plain.value, plain.finish_reason


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    ("schema", "written", "kept"),
    [
        (STRINGS, ["x", *["kiwi"] * 200], ["x", "kiwi"]),
        (STRINGS, ["x", *[""] * 200], ["x", ""]),
        (STRINGS, ["x", *["a.", "b", "c"] * 90], ["x", "a.", "b", "c"]),
        ({"type": "array"}, [{"name": "kiwi", "n": [1]}] * 50, [{"name": "kiwi", "n": [1]}]),
        ({"type": "array"}, [1, "a"] * 99, [1, "a"]),
        (STRINGS | {"minItems": 6}, ["a"] * 200, ["a"] * 6),
        (STRING, "Well:" + PHRASE * 60, "Well:" + PHRASE),
        (STRING, "n" + "o" * 400, "no"),
        (STRING, "😀" * 90, "😀"),
        (STRING, '\n"' * 200, '\n"'),
        (STRING | {"minLength": 150}, "z" * 600, "z" * 150),
        (STRINGS, ["x", *[f"{n}. kiwi" for n in range(4, 99)]], ["x", "4. kiwi"]),
        (STRING, "".join(f"{n}. kiwi\n" for n in range(1, 99)), "1. kiwi"),
        (UNIQUE, [f"{n}) kiwi" for n in range(99)], ["0) kiwi"]),
        (UNIQUE, ["x", *["kiwi", "fig."] * 99], ["x", "kiwi", "fig."]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_run_that_uses_up_the_budget_keeps_one_copy(schema, written, kept, indent, folder):
    assert run(folder, schema, written, indent=indent) == (kept, "repetition")


@pytest.mark.parametrize(
    ("schema", "written", "kept"),
    [(STRINGS, ["x", *[f"{n}. kiwi" for n in range(4, 99)]], ["x", "4. kiwi"]), (UNIQUE, ["fig"] * 99, ["fig"])],
)
def test_it_does_not_matter_where_in_an_item_the_budget_ends(schema, written, kept, folder):
    engine = scripted(folder, writes(json.dumps(written)))
    for budget in range(60, 72):
        result = streamed(engine, schema, max_tokens=budget)
        assert (result.value, result.finish_reason) == (kept, "repetition"), budget


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    ("schema", "written", "kept"),
    [
        (UNIQUE, ["kiwi", "fig", "kiwi", "plum", "fig", "fig", "pear"], ["kiwi", "fig", "plum", "pear"]),
        (UNIQUE, [*["kiwi"] * 25, "fig"], ["kiwi", "fig"]),
        (UNIQUE | {"items": {"enum": ["ab", "c", "d"]}}, ["ab", "ab", "d"], ["ab", "d"]),
        (UNIQUE | {"items": {"type": "number"}}, [12, 3, 12, 3.0, 5], [12, 3, 5]),
        (UNIQUE | {"items": {"properties": {"a": STRING}}}, [{"a": n} for n in "xxy"], [{"a": "x"}, {"a": "y"}]),
        (UNIQUE | {"items": {"properties": {"a": STRING}}}, [{"a": "kiwi"}] * 2, [{"a": "kiwi"}]),
        ({"type": "array", "uniqueItems": True}, [{"a": "kiwi"}, {"a": "kiwi"}], [{"a": "kiwi"}]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_unique_items_lose_each_repeat_and_nothing_else(schema, written, kept, indent, folder):
    assert run(folder, schema, written, indent=indent) == (kept, "repetition")


@pytest.mark.parametrize(
    ("items", "written"),
    [
        ({}, [0] * 200),
        ({}, [[0, True]] * 99),
        ({"enum": ["pass", "fail"]}, ["pass"] * 99),
        ({"properties": {"label": {"enum": ["ok", "no"]}}}, [{"label": "ok"}] * 99),
        (STRING | {"format": "date"}, ["2020-01-01"] * 99),
        ({}, [{"seat": n, "status": "free"} for n in range(200)]),
        (STRING, [f"Room {n}000" for n in range(99)]),
        (STRING, [f"row {n // 2} " + "of a long table, " * 2 for n in range(99)]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_may_be_data_stays_as_far_as_it_fits(items, written, folder):
    value, reason = run(folder, {"type": "array", "items": items}, written)
    assert reason == "length" and len(value) > 4 and value[:-1] == written[: len(value) - 1]


def honest_repeats(rng, depth=2):
    if depth == 0:
        text = rng.choice(["kiwi", "n/a", "é.", "3. fig"])
        return rng.choice([0, True, text, text, text * rng.randint(2, 30), {"seat": 1, "status": text}])
    runs = [[honest_repeats(rng, rng.randrange(depth))] * rng.choice([1, 2, 5, 20 // depth**2]) for _ in range(2)]
    return [item for run in runs for item in run] * rng.choice([1, 1, 3])


@pytest.mark.parametrize("seed", range(12))
def test_an_answer_that_ends_by_itself_is_the_same_whatever_stop_loops_says(seed, folder):
    rng = random.Random(seed)
    value = next(value for _ in itertools.count() if len(json.dumps(value := honest_repeats(rng))) < 1000)
    engine = scripted(folder, writes(json.dumps(value, ensure_ascii=False)))
    off = engine.generate(PROMPT, constraint=JsonSchema({}), stop_loops=False, max_tokens=1000)
    on = streamed(engine, {}, stop_loops=rng.choice([True, "always"]), max_tokens=len(off.tokens) + rng.choice([0, 9]))
    assert (on.tokens, on.finish_reason, on.value) == (off.tokens, "stop", value)


@pytest.mark.parametrize("seed", range(16))
def test_an_endless_loop_ends_valid_with_all_that_came_before_it(seed, folder):
    rng = random.Random(seed)
    cycle = rng.choice([["plum"], ["plum", 7], [{"a": ["plum"]}], "Plum, ", "p"])
    written, kept = cycle * 900, cycle
    for _ in range(rng.randint(0, 3)):
        before = honest_repeats(rng, 0), honest_repeats(rng, 0)
        wrap = rng.choice([lambda inner, before: [*before * 3, inner], lambda inner, before: {"a": before, "b": inner}])
        written, kept = wrap(written, list(before)), wrap(kept, list(before))
    budget = len(json.dumps(kept)) + rng.randint(80, 120)
    engine = scripted(folder, writes(json.dumps(written, ensure_ascii=False)))
    result = streamed(engine, {}, max_tokens=budget)
    assert (result.value, result.finish_reason) == (kept, "repetition")


def test_a_loop_is_drafted(folder):
    engine = scripted(folder, writes(json.dumps(["Mercy Hospital"] * 99)))
    assert streamed(engine, STRINGS, max_tokens=600).finish_reason == "repetition"
    assert engine._batch.launch.passes < 600 / 3


def test_the_rest_of_the_schema_follows_a_cut(folder):
    schema = {"properties": {"list": STRINGS, "n": {"type": "integer"}}, "required": ["list", "n"]}
    assert run(folder, schema, {"list": ["a"] * 99}, {"list": ["a"], "n": 7}) == ({"list": ["a"], "n": 7}, "repetition")


@pytest.mark.parametrize(("item", "start", "unit"), [(STRINGS, b'["kiwi"', b',"kiwi"'), (STRING, b'"kiwi', b"kiwi")])
def test_inner_cuts_can_make_an_outer_loop(item, start, unit, folder):
    def script(text):
        current = re.split(rb"^\[|(?<=\])," if item is STRINGS else rb"^\[|,", text)[-1]
        endless = start + unit * 999
        return [b"["] if not text else [endless[len(current) :]] if endless.startswith(current) else [b","]

    result = streamed(scripted(folder, script), {"type": "array", "items": item})
    assert (result.value, result.finish_reason) == ([["kiwi"] if item is STRINGS else "kiwi"], "repetition")


def test_refunds_have_a_limit(folder):
    def script(text):
        if text.endswith(b'"') and text.count(b'"') % 2:
            return [bytes([65 + text.count(b",")])]
        return [b"z"] if text.count(b'"') % 2 else [b'["' if not text else b",", b'"']

    result = streamed(scripted(folder, script), STRINGS, max_tokens=100)
    assert result.finish_reason == "length" and [len(item) > 2 for item in result.value] == [False] * 5 + [True]


def test_a_duplicate_is_chosen_again_while_the_list_may_not_end(folder):
    drafts = ["kiwi"] * 99, ["kiwi", "fig"], ["kiwi", "kiwi-apple"]
    assert run(folder, UNIQUE | {"minItems": 2}, *drafts) == (["kiwi", "fig"], "repetition")


@pytest.mark.parametrize("constraint", [None, Regex("(?s).+")])
@pytest.mark.parametrize(
    ("written", "kept"),
    [
        ("Well:" + PHRASE * 60, "Well:" + PHRASE),
        ("Here:\n" + "".join(f"{n}. Methodist Hospital\n" for n in range(95, 140)), "Here:\n95. Methodist Hospital"),
        ("。" + "あ" * 200, "。あ"),
    ],
    ids=["phrase", "numbered", "whole characters"],
)
def test_always_ends_loops_in_text_too(written, kept, constraint, folder):
    stream = scripted(folder, writes(written)).stream(
        PROMPT, constraint=constraint, stop_loops="always", max_tokens=200
    )
    assert ("".join(stream), stream.result.finish_reason) == (kept, "repetition")


def test_only_kept_tokens_count_and_length_outranks_repetition(folder):
    schema = {"properties": {"list": STRINGS, "text": STRING}, "required": ["list", "text"]}
    drafts = {"list": ["a"] * 50}, {"list": ["a"], "text": "the quick brown fox jumps over the lazy dog" * 2}
    value, reason = run(folder, schema, *drafts, max_tokens=80)
    assert reason == "length" and value["list"] == ["a"] and value["text"].startswith("the quick brown")


def test_without_stop_loops_or_a_schema_nothing_is_cut(folder):
    value, reason = run(folder, STRINGS, ["a"] * 99, stop_loops=False)
    assert len(value) > 50 and reason == "length"
    assert scripted(folder, writes("z" * 300)).generate(PROMPT, constraint=Regex("z+"), max_tokens=99).text == "z" * 99


@pytest.mark.parametrize("seed", range(15))
def test_a_stream_never_takes_text_back(seed, folder):
    rng = random.Random(seed)

    def value(depth):
        if depth == 0 or rng.random() < 0.3:
            return rng.choice([1, "a", "ab", "é." * rng.choice([1, 40])])
        return [value(depth - 1) for _ in range(rng.randint(1, 2))] * rng.randint(1, 6) + [value(0)]

    run(folder, {"uniqueItems": seed % 3 == 0}, value(2), indent=rng.choice([None, 0]), max_tokens=250)


def test_a_stream_shows_what_cannot_be_a_repeat(folder):
    stream = scripted(folder, writes('["kiwi","fig","plum"]'), drafting=False).stream(
        PROMPT, constraint=JsonSchema(STRINGS)
    )
    shown = ""
    while "fig" not in shown:
        shown += next(stream)
    assert stream.result is None


@pytest.mark.parametrize("items", [0, "pass"])
def test_a_stream_holds_back_no_run_that_may_be_data(items, folder):
    schema = JsonSchema({"type": "array", "items": {"enum": [0, 1, "pass", "fail"]}})
    pieces = list(scripted(folder, writes(json.dumps([items] * 30)), drafting=False).stream(PROMPT, constraint=schema))
    assert max(map(len, pieces)) < 5


def test_penalties_spare_punctuation_whitespace_and_keys(folder):
    text = '[{"name": "kiwi, ab", "ab": 12}, {"name": "x", "ab": true}]'
    engine = scripted(folder, writes(text))
    stream = engine.stream(PROMPT, constraint=JsonSchema({}), presence_penalty=50)
    assert "".join(stream) == text
    counted = [engine.vocabulary.tokens[token] for token in stream._job.last.policy_states[Penalties].recent]
    assert counted == [b"kiwi", b"ab", b"12", b"x", b"true"]


def test_a_real_model_that_loops(smollm):
    schema = JsonSchema({"type": "object", "properties": {"results": STRINGS}, "required": ["results"]})
    result = smollm.generate("List 50 hospitals in Houston.", constraint=schema, max_tokens=150)
    assert result.finish_reason == "repetition" and result.value["results"] and len(result.tokens) < 75


@pytest.mark.parametrize("schema", [STRINGS, UNIQUE])
def test_whitespace_before_a_comma_is_not_shown_too_early(schema, folder):
    stream = scripted(folder, writes('["a"\n  ' + ',"a"\n  ' * 299), drafting=False).stream(
        PROMPT, constraint=JsonSchema(schema)
    )
    assert "".join(stream) == stream.result.text == '["a"]'


@pytest.mark.parametrize("stop_loops", [True, False])
def test_rows_that_just_fit_are_kept_though_the_known_ending_would_not(stop_loops, folder):
    schema = {"properties": {"rows": STRINGS, "a": {"enum": ["qqq", "kiwi"]}}, "required": ["rows", "a"]}
    value = {"rows": ["the kiwi"] * 20, "a": "kiwi"}
    engine = scripted(folder, writes(json.dumps(value, separators=(",", ":"))))
    exact = len(streamed(engine, schema, max_tokens=400).tokens)
    result = streamed(engine, schema, max_tokens=exact, stop_loops=stop_loops)
    assert (result.value, result.finish_reason) == (value, "stop")


def test_equal_lines_that_just_fit_are_kept(folder):
    lines = "the kiwi is free\n" * 10
    engine = scripted(folder, writes(lines))
    exact = len(engine.generate(PROMPT).tokens)
    for stop_loops in (False, "always"):
        assert engine.generate(PROMPT, max_tokens=exact, stop_loops=stop_loops).text == lines
