"""Large schemas, low limits and little time may narrow or delay an answer, and must never break it."""

import json
import random
import threading
import time

import bounds
import oracle
import pytest

import minigen
from minigen import Choice, ConstraintError, JsonSchema, Regex
from minigen.automata import endings, limits, waiting
from minigen.automata.job_guide import JobGuide, NotReady
from minigen.constraint import kinds
from minigen.core import memo
from minigen.schema import branches, layout, logic, numbers, unique, values
from tests import generators

LOW_LIMITS = {
    (endings, "MAX_SEARCH_STATES"): 3,
    (values, "MAX_DEAD_ENDS"): 1,
    (unique, "MAX_SEARCH_STEPS"): 2,
    (unique, "MAX_DISTINCT_VALUES"): 3,
    (logic, "MAX_OUTCOMES"): 2,
    (layout, "MAX_KEY_CLASSES"): 1,
    (layout, "MAX_DISPUTES"): 0,
    (branches, "MAX_BRANCHES"): 2,
    (branches, "MAX_ROUNDS"): 0,
    (numbers, "MAX_DIVISOR_CASES"): 1,
}


def forget():
    for reference in reversed(memo.allowance._tables.valuerefs()):
        if (table := reference()) is not None:
            for _ in range(60 if isinstance(table, limits.Recent) else 1):  # it gives up only a part each time
                table.cache_clear()


@pytest.fixture(params=["usual limits", "low limits"])
def any_limits(request, monkeypatch):
    for (module, name), value in LOW_LIMITS.items() if request.param == "low limits" else ():
        monkeypatch.setattr(module, name, value)
    forget()
    yield
    forget()


@pytest.fixture
def no_time(monkeypatch):
    monkeypatch.setattr(waiting, "STEP_SECONDS", 0.0002)
    monkeypatch.setattr(waiting, "MIN_SLICE_SECONDS", 0.0001)
    forget()


def patiently(guide, call, *arguments):
    while True:
        try:
            return call(*arguments)
        except NotReady:
            while not guide.ready():
                pass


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
        assert limits.listening(done.append, lambda: JsonSchema(bounds.form(size, rule, required)).matches(text))
        return sum(done)

    assert work(48) < 20 * work(12)


def test_a_form_after_one_true_flag(vocabulary):
    guide = JsonSchema(bounds.form(40)).compile(vocabulary)
    state = after(guide, '{"a1":true,', vocabulary)
    assert guide.mask(state).any() and state.ending.text() == b'"b1":""}'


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
        reader = minigen.schema.keywords.Reader(schema, literally=False, of_pydantic=False)
        options = values.Options(values.FLEXIBLE_SPACE, False)
        assert limits.listening(done.append, lambda: endings.is_live(values.value_term(reader.read(), options)))
        return sum(done)

    assert work(1000) < 12 * work(100)


def test_a_tag_that_only_the_parent_requires():
    branches = [{"properties": {"kind": {"const": n}, f"v{n}": {}}} for n in range(600)]
    constraint = JsonSchema({"type": "object", "required": ["kind"], "oneOf": branches})
    assert constraint.matches('{"kind":599,"v599":1}') and not constraint.matches("{}")


def test_the_known_ending_is_allowed_when_no_search_succeeds(vocabulary, monkeypatch):
    guide = Regex(r"(?=.*\d\d)(?=.*[A-Z])(?!.*00)\w{8}!").compile(vocabulary)
    monkeypatch.setattr(endings, "MAX_SEARCH_STATES", 0)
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
    assert json.loads(b"[" * values.MAX_NESTING + state.ending.text())


def test_constraints_from_the_wire_are_kept_within_a_size():
    first = kinds.from_json("choice", '["a"]')
    assert kinds.from_json("choice", '["a"]') is first
    for n in range(3):
        kinds.from_json("choice", json.dumps([str(n) * (kinds.CACHE_BYTES // kinds.BYTES_PER_CHARACTER // 2)]))
    assert kinds.from_json("choice", '["a"]') is not first


def record_of_a_walk(constraint, vocabulary, seed):
    guide, rng, seen = JobGuide(constraint._term, vocabulary), random.Random(seed), []
    state = guide.start
    for _ in range(40):
        mask = patiently(guide, guide.mask, state)
        seen += [mask, guide.ending(state), patiently(guide, guide.forced_text, state)]
        for room in (2, 20):
            assert patiently(guide, guide.fits, state, room) == (len(guide.spell(guide.ending(state))) <= room)
        state = patiently(guide, guide.advance, state, rng.choice([token for token, flag in enumerate(mask) if flag]))
    return seen


@pytest.mark.parametrize("seed", range(3))
def test_neither_timing_nor_memory_changes_a_result(seed, vocabulary, request, monkeypatch):
    rng = random.Random(seed)
    tree = {"anyOf": [bounds.record({"a": {"$ref": "#"}, "b": {"$ref": "#"}}, "ab"), bounds.record({"c": {}}, "c")]}
    constraints = [generators.satisfiable(lambda: generators.form(rng, 20), JsonSchema)[1], JsonSchema(tree)]
    constraints += [JsonSchema(bounds.distinct(bounds.INTEGER, 12)), Regex(r"(?=.*\d\d)(?!.*a)[\w ]{30,}")]
    expected = [record_of_a_walk(constraint, vocabulary, seed) for constraint in constraints]
    request.getfixturevalue("no_time")
    monkeypatch.setattr(memo, "LIMIT_BYTES", 500_000)
    assert [record_of_a_walk(constraint, vocabulary, seed) for constraint in constraints] == expected


def guide_threads():
    return {thread for thread in threading.enumerate() if thread.name == "minigen-guide"}


def test_a_slow_call_works_only_in_its_turns_and_stops_when_closed(no_time):
    calls, steps, before = waiting.Calls(), [], guide_threads()

    def endless():
        while True:
            memo.meter.work(1)
            steps.append(None)

    with pytest.raises(NotReady):
        calls.make("endless", endless)
    [thread] = guide_threads() - before
    assert calls.make("cheap", lambda: 7) == 7
    assert not any(calls.ready() for _ in range(3))
    time.sleep(0.1)
    count = len(steps)
    time.sleep(0.05)
    assert len(steps) == count
    calls.close()
    thread.join(5)
    assert not thread.is_alive() and memo.meter.listener is None


def test_a_slow_call_that_fails_raises_where_it_is_repeated(no_time):
    def failing():
        time.sleep(0.002)
        memo.meter.work(1)
        raise ZeroDivisionError

    calls = waiting.Calls()
    with pytest.raises(ZeroDivisionError):
        patiently(calls, calls.make, "key", failing)


def test_a_row_that_waits_gets_the_same_answer_and_its_neighbour_goes_on(folder, request):
    slow = minigen.Request("?", constraint=JsonSchema(bounds.form(12)), max_tokens=30, temperature=2, seed=1)
    expected = minigen.load(folder).generate_batch([slow])[0].tokens
    request.getfixturevalue("no_time")
    engine = minigen.load(folder)
    job, plain = engine.submit(slow), engine.submit(minigen.Request("?", constraint=Choice(["a"])))
    while not plain.result:
        engine.step()
    assert not job.result
    while not job.result:
        engine.step()
    assert job.result.tokens == expected


def test_the_count_of_a_long_ending_is_not_redone_for_each_token(vocabulary):
    def work(size):
        guide = JobGuide(JsonSchema(bounds.wide(size))._term, vocabulary)
        state, room, done = guide.start, guide.needed(), []
        for token in tokens_of('{"p0": 12, "p1": 345, "p2": 6', vocabulary):
            state = patiently(guide, guide.advance, state, token)
            assert limits.listening(done.append, lambda state=state: guide._fits(state, room + 5))
        return sum(done)

    assert work(500) < 2 * work(50)
