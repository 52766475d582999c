"""Seeded random patterns, schemas and values. Small alphabets make collisions and near misses common."""

import re

import pytest

import minigen

KEYS = ["a", "b", "ab", "é"]
ATOMS = ["a", "b", "c", "A", "1", " ", "é", "🦀", r"\n", ".", r"\d", r"\w", r"\s", r"\W", r"\.", r"\x61"]
ATOMS += ["[ab]", "[^a]", "[a-é]", r"[\d-]", r"[^\w\n]", "[]a]", "(?:)"]
ASSERTIONS = ["^", "$", r"\A", r"\Z", r"\b", r"\B"]
REPEATS = ["*", "+", "?", "*?", "+?", "{2}", "{0,2}", "{,1}", "{2,}", "{1,3}?"]
PATTERNS = ["^a", "b$", "^[ab]*$", "^.{2}$", r"\d", r"^\w+$", "^(?!a).+", "^(a|ab)$", r"\S\s"]
FORMATS = {"date": ["2020-01-31"], "ipv4": ["1.2.3.4"], "email": ["a@a.b", "1@a.b"]}
NUMBERS = [0, 1, 2, -1, 3, 10, 0.5, -2.5, 1.0, 0.1, 255, 1e20]
SCALARS = [None, True, False, "", "a", "b", "ab", "é", '"\n', *NUMBERS]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def heavy(*cases):
    """Parameters that run only with MINIGEN_ALL_TESTS=1."""
    return [pytest.param(case, marks=pytest.mark.heavy) for case in cases]


def pattern(rng, depth=3, assertions=True):
    roll = rng.random()
    if depth == 0 or roll < 0.15:
        return rng.choice(ASSERTIONS if assertions and rng.random() < 0.2 else ATOMS)
    parts = [pattern(rng, depth - 1, assertions) for _ in range(rng.randint(2, 3))]
    if roll < 0.45:
        return "".join(parts)
    if roll < 0.6:
        return rng.choice(["(", "(?:", "(?i:", "(?s:", "(?m:"]) + "|".join(parts) + ")"
    if roll < 0.7 and assertions:
        return f"{rng.choice(['(?=', '(?!'])}{parts[0]}){parts[1]}"
    return f"(?:{pattern(rng, depth - 1, False)}){rng.choice(REPEATS)}"


def value(rng, depth=2):
    roll = rng.random()
    if depth == 0 or roll < 0.6:
        return rng.choice(SCALARS)
    if roll < 0.8:
        return [value(rng, depth - 1) for _ in range(rng.randint(0, 3))]
    return {key: value(rng, depth - 1) for key in rng.sample(KEYS, rng.randint(0, 2))}


def schema(rng, depth=3, kind=None):
    if rng.random() < 0.08:
        return rng.random() < 0.7
    kind = kind or rng.choice(TYPES + ["array", "object", "object"] * (depth > 0))

    def member():
        return {"$ref": "#"} if rng.random() < 0.05 else schema(rng, depth - 1)

    def same():
        return schema(rng, depth - 1, kind)

    def keys():
        return rng.sample(KEYS, rng.randint(1, 2))

    numbers = {
        name: lambda: rng.choice(NUMBERS) for name in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
    }
    numbers["multipleOf"] = lambda: rng.choice([2, 3, 0.5, 0.01, 2.5, 128, 0.125])
    counts = {"string": ["minLength", "maxLength"], "object": ["minProperties", "maxProperties"]}
    counts["array"] = ["minItems", "maxItems", "minContains", "maxContains"]
    makers = {name: lambda: rng.randint(0, 3) for name in counts.get(kind, [])}
    makers |= {
        "integer": numbers,
        "number": numbers,
        "string": {"pattern": lambda: rng.choice(PATTERNS), "format": lambda: rng.choice(list(FORMATS))},
        "array": {"uniqueItems": lambda: True},
        "object": {"required": keys, "dependentRequired": lambda: {rng.choice(KEYS): keys()}},
    }.get(kind, {})
    if rng.random() < 0.3:
        makers |= {"enum": lambda: [value(rng) for _ in range(5)], "const": lambda: value(rng)}
    if depth > 0:
        makers |= {name: lambda: [same() for _ in range(rng.randint(2, 3))] for name in ("anyOf", "oneOf", "allOf")}
        makers |= {"not": same, "if": same}
        if kind == "array":
            makers |= {"items": member, "contains": member, "prefixItems": lambda: [member(), member()]}
        if kind == "object":
            makers |= {
                "properties": lambda: {key: member() for key in keys()},
                "patternProperties": lambda: {rng.choice(PATTERNS): member()},
                "additionalProperties": member,
                "propertyNames": lambda: schema(rng, 0, "string"),
                "dependentSchemas": lambda: {rng.choice(KEYS): same()},
            }
    made = {name: makers[name]() for name in rng.sample(sorted(makers), min(len(makers), rng.randint(1, 4)))}
    if "format" in made and not any(re.search(made.get("pattern", ""), text) for text in FORMATS[made["format"]]):
        del made["format"]  # it would be an annotation, while `jsonschema` would still check it
    made |= {"then": same(), "else": same()} if "if" in made else {}
    return made | ({"type": kind} if rng.random() < 0.7 else {})


def satisfiable(make, build):
    """A random source and its constraint, skipping those that nothing can match."""
    while True:
        source = make()
        try:
            return source, build(source)
        except minigen.ConstraintError as error:
            assert str(error).startswith(("nothing can match", "no match", "the search for")), source


def form(rng, size):
    """An object of many fields under many rules that depend on each other, in each way that a rule can be written."""
    fields = [{"type": "boolean"}, {"enum": ["a", "b", 1]}, {"type": "integer"}, {"type": "string", "maxLength": 3}]
    fields += [{"type": "array", "items": {"enum": [1, 2, 3]}, "uniqueItems": True}, {"type": "object"}]
    properties = {f"f{n}": rng.choice(fields) for n in range(size)}
    keys = list(properties)

    def condition():
        key = rng.choice(keys)
        test = rng.choice([{"const": True}, {"const": "a"}, {"minimum": 3}, {"pattern": "^a"}, {"minItems": 2}])
        return {"properties": {key: test}} | ({"required": [key]} if rng.random() < 0.8 else {})

    def demand():
        needs = {"required": rng.sample(keys, rng.randint(1, 2))}
        return rng.choice([needs, needs, needs, {"not": needs}, condition(), {"minProperties": rng.randint(1, 5)}])

    def rule():
        return rng.choice(
            [
                {"if": condition(), "then": demand()},
                {"if": condition(), "then": demand(), "else": demand()},
                {"if": {"anyOf": [condition(), condition()]}, "then": {"if": condition(), "then": demand()}},
                {"dependentRequired": {rng.choice(keys): rng.sample(keys, 2)}},
                {"dependentSchemas": {rng.choice(keys): demand()}},
                {rng.choice(["anyOf", "anyOf", "oneOf"]): [{"not": condition()}, demand()]},
            ]
        )

    rules = [rule() for _ in range(size // 2)]
    return {"type": "object", "properties": properties, "required": rng.sample(keys, size // 5), "allOf": rules}


def grammar(rng):
    names = ["root", "x", "y"]

    def part(depth):
        roll = rng.random()
        if depth == 0 or roll < 0.5:
            return rng.choice(['"a"', '"b"', '"("', '"ab"', '"é"', '""', "[ab]", "[^a]", ".", *names, *names])
        return f"({choice(depth - 1)})" + rng.choice(["", "*", "+", "?", "{2}", "{0,2}", "{2,}"])

    def choice(depth):
        return " | ".join(" ".join(part(depth) for _ in range(rng.randint(1, 3))) for _ in range(rng.randint(1, 2)))

    return "".join(f"{name} ::= {choice(2)}\n" for name in names)
