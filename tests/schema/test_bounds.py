"""Large schemas, low limits and little time may narrow or delay an answer, and must never break it."""

import itertools
import json
import random

import bounds
import oracle
import pytest

import minigen
from minigen import Choice, ConstraintError, JsonSchema, Regex
from minigen.automata import completions, limits
from minigen.constraint import recent
from minigen.core import memo
from minigen.masks.fewest import FewestTokens
from minigen.masks.token_guide import TokenGuide
from minigen.schema import branches, layout, logic, numbers, unique, values
from tests import generators

LOW_LIMITS = {
    (completions, "MAX_SEARCH_STATES"): 3,
    (values, "MAX_DEAD_ENDS"): 1,
    (unique, "MAX_SEARCH_STEPS"): 2,
    (unique, "MAX_DISTINCT_VALUES"): 3,
    (logic, "MAX_OUTCOMES"): 2,
    (layout, "MAX_KEY_CLASSES"): 1,
    (layout, "MAX_DISPUTED_TESTS"): 0,
    (branches, "MAX_BRANCHES"): 2,
    (branches, "MAX_BRANCHING_RULES"): 0,
    (numbers, "MAX_DIVISOR_CASES"): 1,
}


forget = memo.cache_budget.clear


@pytest.fixture(params=["usual limits", "low limits"])
def any_limits(request, monkeypatch):
    for (module, name), value in LOW_LIMITS.items() if request.param == "low limits" else ():
        monkeypatch.setattr(module, name, value)
    forget()
    yield
    forget()


def tokens_of(text, vocabulary):
    return [vocabulary.tokens.index(bytes([byte])) for byte in text.encode()]


def after(guide, text, vocabulary):
    state = guide.start
    for token in tokens_of(text, vocabulary):
        state = guide.advance(state, token)
    return state


@pytest.mark.parametrize("seed", range(4))
def test_large_schemas_are_sound_and_have_no_dead_ends(seed, vocabulary, any_limits):
    rng = random.Random(seed)
    makers = [lambda: generators.form(rng, rng.choice([10, 25, 60]))] * 3 + [
        lambda: generators.schema(rng, 4, "array")
    ] * 3
    for make in makers:
        schema, constraint = generators.satisfiable(make, lambda made: JsonSchema(made, extra_keys=seed % 2))
        for steps in (5, 60):
            text = oracle.random_walk(constraint.compile(vocabulary), vocabulary, rng, steps)
            assert oracle.checker(schema)(text) is None, (schema, text)


@pytest.mark.parametrize("seed", range(6))
def test_a_form_allows_just_its_valid_answers(seed):
    rng = random.Random(seed)
    choices = [True, False, "a", "b", 1, 5, [], [1, 2], {}]
    for _ in range(8):
        schema = generators.form(rng, rng.choice([4, 6, 12]))
        problem = oracle.checker(schema)
        fitting = {
            key: [value for value in choices if oracle.checker(field)(json.dumps(value)) is None]
            for key, field in schema["properties"].items()
        }
        texts = [
            json.dumps({key: rng.choice(fitting[key]) for key in fitting if rng.random() < 0.8}) for _ in range(40)
        ]
        if valid := [text for text in texts if problem(text) is None]:
            assert list(filter(JsonSchema(schema, extra_keys=True).matches, texts)) == valid, schema


@pytest.mark.parametrize("rule", [bounds.conditional, bounds.implication])
@pytest.mark.parametrize("required", [False, True])
def test_independent_rules_cost_their_sum(rule, required, vocabulary):
    def work(size):
        flags = {f"a{n}": n % 2 == 0 for n in range(size)}
        text = json.dumps(flags | {f"b{n}": "" for n in range(0, size, 2)})
        done = []
        forget()
        assert limits.with_check(done.append, lambda: JsonSchema(bounds.form(size, rule, required)).matches(text))
        return sum(done)

    assert work(48) < 20 * work(12)


def test_a_form_after_one_true_flag(vocabulary):
    guide = JsonSchema(bounds.form(40)).compile(vocabulary)
    state = after(guide, '{"a1":true,', vocabulary)
    assert guide.mask(state).any() and state.completion.text() == b'"b1":""}'


def test_a_flag_that_must_be_true_is_found_behind_many_others():
    schema = bounds.form(30, required=True)
    schema["allOf"] += [{"if": {"properties": {"a0": {"const": False}}}, "then": {"required": ["b29"]}}]
    schema["properties"]["b29"] = False
    assert JsonSchema(schema).matches(json.dumps({f"a{n}": n == 0 for n in range(30)} | {"b0": ""}))


@pytest.mark.parametrize("make", [bounds.wide, bounds.tagged])
def test_compiling_is_linear(make):
    def work(size):
        done, schema = [], make(size)
        forget()
        reader = minigen.schema.keywords.SchemaReader(schema, literally=False)
        options = values.Options(values.FLEXIBLE_SPACE, False)
        assert limits.with_check(done.append, lambda: completions.is_live(values.value_term(reader.read(), options)))
        return sum(done)

    assert work(1000) < 12 * work(100)


def test_a_tag_that_only_the_parent_requires():
    branches = [{"properties": {"kind": {"const": n}, f"v{n}": {}}} for n in range(600)]
    constraint = JsonSchema({"type": "object", "required": ["kind"], "oneOf": branches})
    assert constraint.matches('{"kind":599,"v599":1}') and not constraint.matches("{}")


def test_the_known_completion_is_allowed_when_no_search_succeeds(vocabulary, monkeypatch):
    guide = Regex(r"(?=.*\d\d)(?=.*[A-Z])(?!.*00)\w{8}!").compile(vocabulary)
    monkeypatch.setattr(completions, "MAX_SEARCH_STATES", 0)
    forget()
    texts = [oracle.random_walk(guide, vocabulary, random.Random(seed), 20) for seed in range(5)]
    forget()
    assert all(len(text) == 9 for text in texts)


@pytest.mark.parametrize("name", ["a million items", "1,000 distinct", "a hard intersection", "12 pigeons in 11 holes"])
def test_what_is_too_large_is_refused_with_its_limit(name, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BUILD_WORK", 2_000_000)
    kind, source, _ = bounds.REFUSED[name]
    with pytest.raises(ConstraintError, match=r"limit.*\d"):
        kind(source)


def test_nesting_stops_where_json_can_still_be_read(vocabulary):
    guide = JsonSchema({"type": "array"}).compile(vocabulary)
    state = after(guide, "[" * values.MAX_NESTING, vocabulary)
    assert not guide.mask(state)[vocabulary.tokens.index(b"[")]
    assert json.loads(b"[" * values.MAX_NESTING + state.completion.text())


def test_constraints_from_the_wire_are_kept_within_a_size():
    first = recent.from_json("choice", '["a"]')
    assert recent.from_json("choice", '["a"]') is first
    for n in range(3):
        recent.from_json("choice", json.dumps([str(n) * (recent.CACHE_BYTES // recent.BYTES_PER_CHARACTER // 2)]))
    assert recent.from_json("choice", '["a"]') is not first


def record_of_a_walk(constraint, vocabulary, seed):
    guide, rng, seen = TokenGuide(constraint._term, vocabulary), random.Random(seed), []
    state = guide.start
    for _ in range(40):
        mask = guide.mask(state)
        seen += [mask, guide.completion(state), guide.jump_forward_text(state)]
        for room in (2, 20):
            assert guide.fits(state, room) == (len(guide.fewest_tokens(guide.completion(state))) <= room)
        state = guide.advance(state, rng.choice([token for token, flag in enumerate(mask) if flag]))
    return seen


@pytest.mark.parametrize("seed", range(3))
def test_forgetting_changes_no_result(seed, vocabulary, monkeypatch):
    rng = random.Random(seed)
    tree = {"anyOf": [bounds.record({"a": {"$ref": "#"}, "b": {"$ref": "#"}}, "ab"), bounds.record({"c": {}}, "c")]}
    constraints = [generators.satisfiable(lambda: generators.form(rng, 20), JsonSchema)[1], JsonSchema(tree)]
    constraints += [JsonSchema(bounds.distinct(bounds.INTEGER, 12)), Regex(r"(?=.*\d\d)(?!.*a)[\w ]{30,}")]
    expected = [record_of_a_walk(constraint, vocabulary, seed) for constraint in constraints]
    forget()
    monkeypatch.setattr(memo, "LIMIT_BYTES", 500_000)
    assert [record_of_a_walk(constraint, vocabulary, seed) for constraint in constraints] == expected


def test_the_verdict_on_a_costly_constraint_does_not_depend_on_what_is_cached(monkeypatch):
    monkeypatch.setattr(limits, "MAX_BUILD_WORK", 3_000_000)
    monkeypatch.setattr(memo, "LIMIT_BYTES", 2_500_000)

    def is_accepted(*alphabets):
        try:
            return bool(
                Regex(
                    "|".join(f"(?=[{a}{b}]*{a}[{a}{b}]{{7}}$)[{a}{b}]*{b}[{a}{b}]{{7}}" for a, b in alphabets)
                    + "|z{99}"
                )
            )
        except ConstraintError:
            return False

    pairs, verdicts = ["ab", "cd", "ef", "gh"], []
    for count in range(1, 5):
        forget()
        verdicts.append(is_accepted(*pairs[:count]))
    assert verdicts[0] and not verdicts[-1]
    assert [is_accepted(*pairs[:count]) for count in range(1, 5)] == verdicts
    assert [is_accepted(*pairs[:count]) for count in range(1, 5) for _ in "12"][1::2] == verdicts


def test_huge_inputs_are_refused_at_once(engine, monkeypatch):
    monkeypatch.setattr(FewestTokens, "of_text", None)
    with pytest.raises(minigen.RequestError, match="needs at least 200000 tokens, but max_tokens is 20"):
        engine.generate("?", constraint=Regex("a{1000000}"), max_tokens=20)
    with pytest.raises(ConstraintError, match="limit of 250000 options"):
        Choice(map(str, itertools.count()))


def test_the_count_of_a_long_completion_is_not_redone_for_each_token(vocabulary):
    def work(size):
        guide = TokenGuide(JsonSchema(bounds.wide(size))._term, vocabulary)
        state, room, done = guide.start, guide.cost(guide.start), []
        for token in tokens_of('{"p0": 12, "p1": 345, "p2": 6', vocabulary):
            state = guide.advance(state, token)
            assert limits.with_check(done.append, lambda state=state: guide.fits(state, room + 5))
        return sum(done)

    assert work(500) < 2 * work(50)


def test_a_schema_that_must_nest_too_deeply_is_refused_with_that_limit():
    schema = {"type": "integer"}
    for _ in range(values.MAX_NESTING + 1):
        schema = {"type": "array", "minItems": 1, "items": schema}
    with pytest.raises(ConstraintError, match="limit of 400 levels"):
        JsonSchema(schema)


def test_compiling_a_large_schema_leaves_the_tables_of_other_requests(monkeypatch):
    forget()
    monkeypatch.setattr(memo.cache_budget, "clear", pytest.fail)
    JsonSchema({"oneOf": [{"type": "object", "required": [f"k{n}"]} for n in range(150)]})
    assert memo.cache_budget.spent > limits.MAX_BUILD_WORK - memo.LIMIT_BYTES


def test_dicts_that_share_their_objects_are_refused_before_they_are_written_out(engine):
    shared = {}
    for _ in range(40):
        shared = {"properties": {"a": shared, "b": shared}}
    with pytest.raises(ConstraintError, match="limit of 8388608 bytes"):
        JsonSchema(shared)
    tool, message = {"function": {"name": "f", "parameters": shared}}, {"role": "user", "content": "?", "x": shared}
    for options in ({"template_options": shared}, {"tools": [tool]}, {"prompt": [message]}):
        with pytest.raises(minigen.RequestError, match="limit of 8388608 bytes"):
            engine.generate(**{"prompt": "?"} | options)
