import copy
import functools
import json
import pickle
import random
from pathlib import Path

import oracle
import pytest

from minigen import Choice, ConstraintError, JsonSchema, Regex
from minigen.schema.formats import FORMATS
from tests import generators

REPORTED = [json.loads(line) for line in (Path(__file__).parent / "reported_cases.jsonl").read_bytes().splitlines()]
DRAFT_4, DRAFT_7 = ({"$schema": f"http://json-schema.org/draft-0{n}/schema#"} for n in (4, 7))
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
CAT = {"properties": {"kind": {"const": "cat"}, "lives": INTEGER}, "required": ["kind"]}
DOG = {"properties": {"kind": {"const": "dog"}, "bark": STRING}, "required": ["kind"]}


@pytest.mark.parametrize("case", REPORTED, ids=lambda case: case["id"])
def test_cases_shaped_like_other_engines_bug_reports(case):
    constraint = (
        Regex(case["constraint"]) if case["kind"] == "regex" else JsonSchema(case["constraint"], extra_keys=True)
    )
    assert all(map(constraint.matches, case["accept"]))
    assert not any(map(constraint.matches, case["reject"]))


@pytest.mark.parametrize("seed", range(10))
def test_random_schemas_are_sound_and_have_no_dead_ends(seed, vocabulary):
    rng = random.Random(seed)
    for extra_keys in (False, True) * 15:
        schema, constraint = generators.satisfiable(
            lambda: generators.schema(rng), lambda source, extra=extra_keys: JsonSchema(source, extra_keys=extra)
        )
        problem, guide = oracle.checker(schema), constraint.compile(vocabulary)
        for text in (oracle.random_walk(guide, vocabulary, rng, 25) for _ in range(4)):
            assert constraint.matches(text) and problem(text) is None, (schema, text)
        for text in (json.dumps(generators.value(rng), ensure_ascii=rng.random() < 0.5) for _ in range(30)):
            assert not constraint.matches(text) or problem(text) is None, (schema, text)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_means_the_same(duplicate):
    schema = JsonSchema({"properties": {"a": STRING}, "type": "object"}, extra_keys=True, whitespace="compact")
    texts = ['{"a":""}', '{"a":5}', '{"b":5}', "{ }", "a", "aa"]
    for constraint in (schema, Regex("a+"), Choice(["aa"])):
        assert list(map(duplicate(constraint).matches, texts)) == list(map(constraint.matches, texts))


def test_a_state_copies_to_itself_and_refuses_to_be_pickled(vocabulary):
    guide = JsonSchema(STRING).compile(vocabulary)
    assert copy.deepcopy([guide, guide.start]) == [guide, guide.start]
    with pytest.raises(TypeError, match="pickled"):
        pickle.dumps(guide.start)


@pytest.mark.parametrize("harmless", [{"anyOf": [{"not": {}}, STRING]}, {"uniqueItems": True}])
def test_the_blame_for_an_impossible_schema_falls_on_its_cause(harmless):
    properties = {"a": INTEGER | {"minimum": 5, "maximum": 2}, "b": harmless}
    with pytest.raises(ConstraintError, match="maximum at #/properties/a$"):
        JsonSchema({"type": "object", "properties": properties, "required": ["a"]})


@pytest.mark.parametrize("seed", range(20))
def test_large_factors_allow_exactly_the_prefixes_of_their_multiples(seed, vocabulary):
    rng = random.Random(seed)
    factors = rng.sample([3, 128, 360, 1024, 3600, 86400, 187.5], rng.randint(1, 2))
    low, gap, high = sorted(rng.randint(-300_000, 300_000) for _ in range(3))
    schema = INTEGER | {"minimum": low, "maximum": high, "not": {"minimum": gap, "maximum": gap + 20_000}}
    logic, holds = [("anyOf", any), ("allOf", all), ("oneOf", lambda verdicts: sum(verdicts) == 1)][seed % 3]
    schema[logic] = [{"multipleOf": factor} for factor in factors]
    numbers = [n for n in range(low, high + 1) if holds(n % factor == 0 for factor in factors)]
    texts = {str(number) for number in numbers if not gap <= number <= gap + 20_000}
    prefixes = {text[:end] for text in texts for end in range(len(text) + 1)}
    if not texts:
        with pytest.raises(ConstraintError, match="no value meets"):
            JsonSchema(schema)
        return
    guide = JsonSchema(schema).compile(vocabulary)
    ids = {symbol: vocabulary.tokens.index(symbol.encode()) for symbol in "0123456789"}
    for prefix in rng.choices(sorted(prefixes - {"", "-"}), k=40):
        state = functools.reduce(guide.advance, [vocabulary.tokens.index(c.encode()) for c in prefix], guide.start)
        mask = guide.mask(state).tolist()
        assert {digit for digit in ids if mask[ids[digit]]} == {digit for digit in ids if prefix + digit in prefixes}
        assert mask[1] == (prefix in texts)


@pytest.mark.parametrize("seed", range(4))
def test_random_schemas_allow_every_valid_plain_scalar(seed):
    rng = random.Random(seed)
    for _ in range(60):
        schema = generators.schema(rng, kind=rng.choice(["string", "number", "integer"]))
        texts = [json.dumps(value) for value in (None, True, "", "a", "ab", "b1", 0, 1, -1, 3, 10, 0.5, -2.5)]
        if valid := [text for text in texts if oracle.checker(schema)(text) is None]:
            assert all(map(JsonSchema(schema, extra_keys=True).matches, valid)), schema


@pytest.mark.parametrize("name", FORMATS)
def test_formats(name, vocabulary):
    schema = STRING | {"format": name}
    guide, problem = JsonSchema(schema).compile(vocabulary), oracle.checker(schema)
    for seed in range(20):
        text = oracle.random_walk(guide, vocabulary, random.Random(seed), 30)
        assert problem(text) is None, text


@pytest.mark.parametrize(
    ("schema", "accepted", "rejected"),
    [
        ({"pattern": "^Play"}, ['"Play"', r'"Play K\u00f6ln\/"'], [r'"P\u006cay"']),
        ({"not": {"const": "a"}}, ['"b"', "1"], ['"a"', r'"\u0061"']),
        ({"not": INTEGER}, ["1.5"], ["1", "1.0", "1e0", "1.00000000000000000001"]),
        ({"exclusiveMaximum": 1}, ["0.99999"], ["1", "0.99999999999999999999"]),
        ({"minimum": 1e30}, ["1" + "0" * 31], ["9" * 29]),
        ({"minimum": 1.7e308}, ["17" + "1" * 307, "1.71e308"], ["2" + "0" * 308, "1.8e308"]),
        ({"exclusiveMinimum": 0, "maximum": 1e-25}, ["0." + "0" * 25 + "1"], ["0"]),
        ({"multipleOf": 0.1}, ["0.3", "-7"], ["0.35"]),
        ({"multipleOf": 0.123456789}, ["0.246913578", "-123456789", "0.0"], ["0.123456788", "1"]),
        ({"type": "number"}, ["1e308", "-5e-324", "1" * 40 + "." + "1" * 40], ["1e309", "18e307", "1" * 41]),
        (STRING, [r'"\ud83e\udd80"', r'"\/"'], [r'"\ud83e"', r'"\udd80a"']),
        ({"maxLength": 1}, ['"🦀"', r'"\ud83e\udd80"'], ['"ab"']),
        ({"pattern": "^a$"}, ['"a"'], [r'"a\n"']),
        ({"not": {"pattern": "^a$"}}, ['"b"'], ['"a"', r'"a\n"']),
        ({"pattern": r"^\D$"}, ['"é"'], ['"٣"']),
        (
            {"pattern": r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)$"},
            ['"-12.50"'],
            ['"-."', '"1.234"'],
        ),
        ({"minLength": 1, "anyOf": [{"pattern": "^a*$", "maxLength": 5}, {"format": "json-pointer"}]}, ['"a"'], ['""']),
        ({"oneOf": [{"const": ""}, {"pattern": "^a*$"}]}, ['"a"'], ['""']),
        (STRING | {"maxLength": 0, "pattern": "^a*$"}, ['""'], ['"a"']),
        ({"propertyNames": {"format": "ipv4"}, "properties": {"999.1.1.1": {}}}, ["{}"], ['{"999.1.1.1":1}']),
        (
            {"properties": {"é": {"type": "number"}}, "patternProperties": {r"^\w$": {"minimum": 5}}},
            ['{"é":5}'],
            ['{"é":4}', '{"é":"a"}'],
        ),
        ({"format": "colour"}, ['"anything"'], []),
        ({"oneOf": [{"format": "ipv4"}, {"format": "ipv6"}]}, ['"1.2.3.4"', '"::1"'], ['"x"']),
        ({"uniqueItems": True}, ['["a","\\u0062",1,true,[1],[true]]'], ['["a","\\u0061"]', "[1,1.0]", "[0,-0]"]),
        ({"uniqueItems": True}, ['[{"a":1,"b":2},{"a":2,"b":1}]'], ['[{"a":1,"b":[2]}, { "b": [2.0], "a":1}]']),
        ({"uniqueItems": True}, ["[0.1,0.11]"], ["[0.1,0.10000000000000000001]", "[10,1e1]"]),
        ({"type": "object"}, ['{"a":1,"b":2}'], ['{"a":1,"a":2}', r'{"a":1,"\u0061":2}']),
        ({"properties": {"a": {}, "b": {}}}, ['{"a":1,"b":2}', '{"b":1,"a":2}'], ['{"a":1,"a":2}', '{"c":1}']),
        ({"oneOf": [CAT, DOG]}, ['{"kind":"dog","bark":""}'], ['{"kind":"cat","bark":""}']),
        ({"allOf": [CAT, {"properties": {"age": {}}}]}, ['{"kind":"cat","lives":9,"age":1}'], ["{}"]),
        (CAT | {"unevaluatedProperties": INTEGER}, ['{"kind":"cat","x":1}'], ['{"kind":"cat","x":""}']),
        (DRAFT_4 | {"minimum": 1, "exclusiveMinimum": True}, ["2"], ["1"]),
        (DRAFT_4 | {"not": {"enum": [1]}}, ["2"], ["1"]),
        (DRAFT_7 | {"items": [STRING], "additionalItems": INTEGER}, ['["a",1]'], ['["a","b"]']),
        (DRAFT_7 | {"dependencies": {"a": ["b"]}}, ['{"a":1,"b":2}', '{"b":1}'], ['{"a":1}']),
        # Draft 7 ignores what stands beside a $ref, so under `not` only the $ref may be relied on.
        (DRAFT_7 | {"not": {"$ref": "#/definitions/s", "maxLength": 1}, "definitions": {"s": STRING}}, ["1"], ['"ab"']),
        ({"$ref": "#x", "$defs": {"a": {"$anchor": "x"} | STRING}}, ['""'], ["1"]),
        (
            {"$id": "urn:a", "$ref": "urn:b#/$defs/~1%25", "$defs": {"b": {"$id": "urn:b", "$defs": {"/%": STRING}}}},
            ['""'],
            ["1"],
        ),
    ],
)
def test_edges(schema, accepted, rejected):
    constraint = JsonSchema(schema)
    assert [text for text in accepted if not constraint.matches(text)] == []
    assert [text for text in rejected if constraint.matches(text)] == []


def test_options():
    negated = {"type": "object", "not": {"properties": {"b": STRING, "a": STRING}}}
    assert JsonSchema(negated, extra_keys=True).matches('{"b":"","a":0}')
    assert JsonSchema(CAT, extra_keys=True).matches('{"kind":"cat","x":1}')
    assert JsonSchema("{}").matches(json.dumps({"a": [1, {}]}, indent=4))
    assert not JsonSchema(True, whitespace="compact").matches("[1, 2]")


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"items": {"$ref": "https://example.com/a"}}, r"remote.*#/items/\$ref"),
        ({"$ref": "#/$defs/none"}, "points to nothing"),
        ({"$ref": "#"}, "leads back"),
        ({"properties": {"a/b": {"$dynamicRef": "#x"}}}, r"\$dynamicRef.*#/properties/a~1b/"),
        ({"anyOf": [CAT], "unevaluatedProperties": False}, "unevaluatedProperties.*#/unevaluatedProperties"),
        ({"type": "array", "not": {"uniqueItems": True}}, "uniqueItems.*#/not/uniqueItems"),
        ({"items": {"pattern": r"(a)\1"}}, "backreference.*column 4.*#/items/pattern"),
        ({"type": "text"}, "'text' is not a JSON type at #/type"),
        ({"properties": {"a": 3}}, "#/properties/a"),
        ({"required": "a"}, "#/required"),
        ({"minLength": -1}, "#/minLength"),
        ({"maximum": "1"}, "#/maximum"),
        ({"unevaluatedItems": False, "prefixItems": 5}, "#/prefixItems"),
        ({"type": "object", "minProperties": 1000}, "limits"),
        ({"multipleOf": 0}, "#/multipleOf"),
        ({"const": float("nan")}, "#/const"),
        ("{", "not JSON.*line 1"),
        ({"const": {1, 2}}, "not JSON"),
        (False, "nothing can match"),
        (
            {"type": "object", "properties": {"a": INTEGER | {"minimum": 2, "maximum": 1}}, "required": ["a"]},
            "#/properties/a",
        ),
        ({"type": "array", "items": {"$ref": "#"}, "minItems": 1}, "nothing can match"),
        ({"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True, "minItems": 3}, "nothing can match"),
        ({"type": "object", "properties": {"a": {}}, "minProperties": 2}, "extra_keys"),
        (STRING | {"minLength": 10**9}, "limits"),
        ('{"not":' * 100 + "{}" + "}" * 100, "nest more than"),
        ('{"items":' * 5000 + "{}" + "}" * 5000, "nests too deeply"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_refusals_name_the_place(schema, message):
    with pytest.raises(ConstraintError, match=message):
        JsonSchema(schema)


def nested(depth):
    schema = INTEGER
    for _ in range(depth):
        schema = {"type": "array", "items": schema, "minItems": 1}
    return schema


TWO_READINGS = {
    "anyOf": [{"items": {"$ref": "#"}, "maxItems": 2}, {"items": {"$ref": "#"}, "minItems": 1}, {"items": {}}]
}


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (STRING | {"maxLength": 100_000}, json.dumps("ab" * 300)),
        ({"properties": {f"p{n}": INTEGER for n in range(200)}}, '{"p7":1,"p199":2}'),
        ({"enum": [f"v{n}" for n in range(10_000)]}, '"v9999"'),
        ({"items": {"$ref": "#"}}, "[" * 300 + "]" * 300),
        ({"items": {"$ref": "#"}, "uniqueItems": True}, "[" * 200 + "]" * 200),
        (TWO_READINGS, "[" * 200 + "]" * 200),
        (nested(200), "[" * 200 + "1" + "]" * 200),
        ({"type": "array", "items": INTEGER, "minItems": 1536}, json.dumps([1] * 1536)),
        ({"dependentRequired": {f"a{n}": [f"b{n}"] for n in range(30)}}, '{"a3":1,"b3":1,"a9":1,"b9":1}'),
        ({"oneOf": [{"properties": {"k": {"const": n}}, "required": ["k"]} for n in range(60)]}, '{"k":59}'),
    ],
    ids=lambda value: str(value)[:30],
)
@pytest.mark.heavy
def test_large_schemas(schema, text, vocabulary):
    guide = JsonSchema(schema).compile(vocabulary)
    state = guide.start
    for token in [*(vocabulary.tokens.index(bytes([byte])) for byte in text.encode()), 1]:
        assert guide.mask(state)[token]
        state = guide.advance(state, token)


def test_a_key_that_only_a_negation_requires_can_be_written():
    schema = {"type": "object", "properties": {"a": {}}, "not": {"properties": {"b": {"type": "string"}}}}
    assert JsonSchema(schema).matches('{"b":0}') and not JsonSchema(schema).matches("{}")
