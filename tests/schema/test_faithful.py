"""Every valid value can be written, and whatever can be written is valid. Pydantic and `jsonschema` are the judges."""

import dataclasses
import datetime
import enum
import ipaddress
import json
import math
import random
import re
import struct
import uuid
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Literal

import oracle
import pydantic
import pydantic_core
import pytest
from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field, TypeAdapter

from minigen import ConstraintError, JsonSchema, Request
from tests import generators
from tests.scripted import PROMPT, scripted, writes

NAMES = ["Müller", "José", "Łukasz", "Αθηνά", "कमला", "王伟", "O_Neil", "ada99"]
HOSTS = ["localhost", "example.org", "192.168.1.1", "[2001:db8::1]", "my_host.lan", "3com.com", "münchen.de"]
PATHS = ["", "/", "/api/tags", "/wiki/Köln", "/a b", "/q?x[]=1|2&y={z}#top", "?page=2", "/100%"]


def double(rng):
    if rng.random() < 0.3:
        value = struct.unpack("d", rng.randbytes(8))[0]
        return value if math.isfinite(value) else 0.0
    return rng.choice([rng.random(), rng.uniform(-9, 9), float(f"{rng.randint(-999, 999)}e{rng.randint(-25, 25)}")])


def decimal(rng):
    return Decimal(rng.randint(-(10 ** rng.randint(0, 9)), 10 ** rng.choice([1, 3, 6, 30]))).scaleb(rng.randint(-9, 2))


def zone(rng):
    return rng.choice([None, datetime.UTC, datetime.timezone(datetime.timedelta(minutes=rng.randint(-720, 840)))])


def moment(rng):
    since = datetime.timedelta(seconds=rng.randrange(315_000_000_000), microseconds=rng.choice([0, 1500, 999_999]))
    return (datetime.datetime.min + since).replace(tzinfo=zone(rng))


def duration(rng):
    return datetime.timedelta(seconds=rng.uniform(-1, 1) * 10 ** rng.randint(-3, 13))


def url(rng):
    port = rng.choice(["", ":11434", f":{rng.randrange(65536)}"])
    server = rng.choice(["", "", "ada:pw@"]) + rng.choice(HOSTS) + port
    others = ["file:///tmp/é.txt", "mailto:ada@example.org", "urn:isbn:0451450523"]
    return rng.choice([*(f"{scheme}://{server}{rng.choice(PATHS)}" for scheme in ("http", "https", "s3")), *others])


def name(rng):
    return rng.choice(NAMES)


def text(pattern):
    return Annotated[str, Field(pattern=pattern)]


class Colour(enum.Enum):
    RED = "rot"
    GREEN = "grün"


class Person(BaseModel):
    name: text(r"^\w+$")
    age: int | None = None
    height: pydantic.PositiveFloat = 1.8
    colours: set[Colour] = set()


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, regex_engine="python-re")
    at: datetime.datetime
    word: text(r"^(?!_)\w+$")


@dataclasses.dataclass
class Point:
    x: float
    y: Annotated[float, Field(ge=-90, le=90)] = 0


TYPES = {
    "int": (int, lambda rng: rng.randint(-(10**39), 10**39) >> rng.randrange(130)),
    "bounded int": (Annotated[int, Field(gt=-5, le=65535)], lambda rng: rng.randint(-9, 70_000)),
    "float": (float, double),
    "positive": (pydantic.PositiveFloat, double),
    "not positive": (pydantic.NonPositiveFloat, double),
    "probability": (Annotated[float, Field(ge=0, lt=1)], double),
    "large": (Annotated[float, Field(ge=6.02e23)], double),
    "int or float": (Annotated[int | float, Field(ge=1, le=5)], double),
    "tiny literal": (Literal[1e-07, 2.5, 1e22], lambda rng: rng.choice([1e-07, 2.5, 1e22])),
    "decimal": (Decimal, decimal),
    "four digits": (Annotated[Decimal, Field(max_digits=4)], decimal),
    "eight places": (Annotated[Decimal, Field(decimal_places=8)], decimal),
    "price": (Annotated[Decimal, Field(max_digits=7, decimal_places=2, gt=0)], decimal),
    "rate": (Annotated[Decimal, Field(max_digits=3, decimal_places=3)], decimal),
    "bounded decimal": (Annotated[Decimal, Field(ge=Decimal("-0.5"), le=100)], decimal),
    "date": (datetime.date, lambda rng: moment(rng).date()),
    "datetime": (datetime.datetime, moment),
    "naive": (pydantic.NaiveDatetime, moment),
    "aware": (pydantic.AwareDatetime, moment),
    "time": (datetime.time, lambda rng: moment(rng).timetz()),
    "timedelta": (datetime.timedelta, duration),
    "http": (pydantic.HttpUrl, url),
    "any http": (pydantic.AnyHttpUrl, url),
    "any url": (pydantic.AnyUrl, url),
    "file": (pydantic.FileUrl, url),
    "email": (pydantic.EmailStr, lambda rng: f"{name(rng)}.{name(rng)}+x@{rng.choice(['a-b.co.uk', 'münchen.de'])}"),
    "uuid": (pydantic.UUID4, lambda rng: uuid.UUID(int=rng.getrandbits(128), version=4)),
    "address": (pydantic.IPvAnyAddress, lambda rng: ipaddress.ip_address(rng.getrandbits(rng.choice([32, 40, 128])))),
    "word": (text(r"^\w+$"), name),
    "letters": (text(r"^[^\W\d_]+$"), name),
    "no word": (text(r"^\W\D$"), lambda rng: rng.choice(["-é", "€a", " 王"])),
    "whole word": (text(r"\bmüller\b"), lambda rng: rng.choice(["frau müller", "müllerà", "émüller", "(müller)é"])),
    "any case": (text("(?i)^(müller|αθηνά)$"), lambda rng: rng.choice([str.upper, str.lower])(name(rng))),
    "compiled": (text(re.compile(r"^\w+$")), name),
    "keys": (dict[text(r"^\w+$"), float], lambda rng: {name(rng): double(rng) for _ in range(3)}),
    "float keys": (dict[pydantic.PositiveFloat, bool], lambda rng: {1.0: True, abs(double(rng)): False}),
    "person": (list[Person], lambda rng: [{"name": name(rng), "height": double(rng), "colours": ["grün"]}]),
    "strict": (Strict, lambda rng: {"at": moment(rng), "word": name(rng)}),
    "point": (tuple[Point, Colour], lambda rng: ({"x": double(rng), "y": double(rng)}, "rot")),
}
EXOTIC_HOST = re.compile(r"(//|@)[^/?#]*([^\0-\x7f]|--|[\w-]{64})")


def problem_with(adapter, written):
    try:
        adapter.validate_json(written)
    except pydantic.ValidationError as error:
        return error
    return None


@pytest.mark.parametrize("case", TYPES)
def test_what_pydantic_writes_is_matched(case):
    kind, draw = TYPES[case]
    rng, adapter, constraint, count = random.Random(case), TypeAdapter(kind), JsonSchema(kind), 0
    for drawn in (draw(rng) for _ in range(300)):
        try:
            value = adapter.validate_python(drawn)
        except pydantic.ValidationError:
            continue
        texts = [
            adapter.dump_json(value).decode(),
            json.dumps(adapter.dump_python(value, mode="json"), ensure_ascii=False),
        ]
        texts += [json.dumps(drawn, ensure_ascii=False)] if isinstance(drawn, str) else []  # as a person would write it
        assert [each for each in texts if not constraint.matches(each)] == []
        count += 1
    assert count >= 5


@pytest.mark.parametrize("case", TYPES)
def test_what_the_mask_lets_through_is_validated(case, vocabulary):
    kind, draw = TYPES[case]
    rng, adapter, constraint = random.Random(case), TypeAdapter(kind), JsonSchema(kind)
    guide = constraint.compile(vocabulary)
    walks = [oracle.random_walk(guide, vocabulary, rng, rng.choice([3, 12, 30])) for _ in range(12)]
    # A walk seldom comes near a border, so valid and invalid values are also changed a little.
    for written in (pydantic_core.to_json(draw(rng), fallback=str).decode() for _ in range(300)):
        at = rng.randrange(len(written))
        changed = written[:at] + rng.choice(["", *"0169.:-eTZ/@é"]) + written[at + rng.randint(0, 1) :]
        walks += filter(constraint.matches, [written, changed])
    refused = [each for each in walks if problem_with(adapter, each)]
    assert [each for each in refused if not EXOTIC_HOST.search(each.replace("\\/", "/"))] == []


@pytest.mark.parametrize(
    ("kind", "written"),
    [
        (pydantic.HttpUrl, '"http://localhost:11434/api"'),
        (pydantic.HttpUrl, '"http://192.168.1.1/admin"'),
        (pydantic.HttpUrl, '"https://de.wikipedia.org/wiki/Köln"'),
        (Annotated[Decimal, Field(max_digits=4)], "250"),
        (Annotated[Decimal, Field(gt=0)], '"102.40"'),
        (pydantic.PositiveFloat, "2.5e-4"),
        (pydantic.PositiveFloat, "602E+21"),
        (float, "1.5e-300"),
        (int, "1" * 25),
        (datetime.datetime, '"2025-03-04T15:00:00"'),
        (datetime.datetime, '"2025-03-04"'),
        (datetime.time, '"09:30"'),
        *[(datetime.timedelta, f'"{each}"') for each in ("PT1.5S", "PT1H30S", "-PT15M", "P2W")],
        (text(r"^\w+$"), '"Müller"'),
        (text(r"^\w+$"), r'"M\u00fcller"'),
    ],
    ids=str,
)
def test_the_caller_gets_what_the_model_wrote(kind, written, folder):
    result = scripted(folder, writes(written)).generate(PROMPT, constraint=kind)
    assert (result.value, result.finish_reason) == (TypeAdapter(kind).validate_json(written), "stop")


def test_a_functions_arguments_are_read_as_its_types_and_shown_plainly(engine):
    def book(who: text(r"^\w+$"), at: datetime.datetime, price: Annotated[Decimal, Field(gt=0)], url: pydantic.HttpUrl):
        pass

    request = Request("?", tools=Request("?", tools=[book]).tools)  # as `act` passes them on
    arguments = JsonSchema(request.tools[0]["function"]["parameters"])
    assert arguments.matches('{"who": "Müller", "at": "2025-03-04T15:00", "price": "1.50", "url": "http://a:11434/ö"}')
    prompt = b"".join(engine.vocabulary.tokens[token] for token in engine.tokenize("?", tools=[book]))
    assert b"date-time" in prompt and b"x-minigen" not in prompt


def test_a_type_whose_key_has_no_name_is_refused():
    def model(alias, **config):
        return pydantic.create_model("M", __config__=config, name=(str | None, Field(None, validation_alias=alias)))

    with pytest.raises(ConstraintError, match="AliasPath"):
        JsonSchema(list[model(AliasPath("user", "name"))])
    for works in (
        model(AliasPath("user", "name"), populate_by_name=True),
        model(AliasChoices(AliasPath("a", 0), "name")),
    ):
        assert JsonSchema(works).matches('{"name": "Ada"}') and works.model_validate_json('{"name": "Ada"}').name


def test_a_format_gives_way_only_to_a_pattern_that_contradicts_it():
    local = JsonSchema({"type": "string", "format": "time", "pattern": r"^\d\d:\d\d:\d\d$"})
    either = JsonSchema({"type": "string", "format": "time", "pattern": r"^\d\d:\d\d:\d\dZ?$"})
    assert local.matches('"09:30:00"') and either.matches('"09:30:00Z"') and not either.matches('"09:30:00"')


@pytest.mark.parametrize("seed", range(5))
def test_a_number_is_matched_just_if_it_is_in_bounds_as_written_and_as_a_double(seed):
    rng = random.Random(seed)
    for _ in range(25):
        low, high = sorted(rng.choice([double(rng), 0, 1, 100, -2.5, 2**63 - 1]) for _ in "lh")
        if low == high:
            continue
        is_strict = rng.random() < 0.5
        names = ["exclusiveMinimum", "exclusiveMaximum"] if is_strict else ["minimum", "maximum"]
        constraint = JsonSchema(dict(zip(names, [low, high])))
        for _ in range(60):
            near = Decimal(repr(rng.choice([low, high, double(rng)]))) * Decimal(
                rng.choice(["1", "1", "1.01", ".9", "10", "-1"])
            )
            shift = near.adjusted() + rng.randint(-4, 4)
            written = f"{near.normalize().scaleb(-shift):f}{rng.choice('eE')}{shift:{rng.choice(['', '+03'])}}"
            readings = [(Fraction(repr(low)), Fraction(written), Fraction(repr(high))), (low, float(written), high)]
            is_valid = all(a < b < c if is_strict else a <= b <= c for a, b, c in readings)
            is_on_a_double = Fraction(repr(float(written))) == Fraction(written) if math.isfinite(float(written)) else 0
            assert is_valid if constraint.matches(written) else not (is_valid and is_on_a_double), (low, high, written)


def shuffled(value, rng, ordered=()):
    """The same value with its keys in a random order, but for the `ordered` ones of the outermost object."""
    if isinstance(value, list):
        return [shuffled(item, rng) for item in value]
    if not isinstance(value, dict):
        return value
    in_order = (key for key in ordered if key in value)
    keys = [next(in_order) if key in ordered else key for key in rng.sample(list(value), len(value))]
    return {key: shuffled(value[key], rng) for key in keys}


@pytest.mark.parametrize("seed", range(8))
def test_optional_keys_come_anywhere_and_required_ones_in_order(seed):
    rng, valid = random.Random(seed), 0
    choices = [True, False, "a", "b", 1, 5, [], [1, 2], {}]
    for _ in range(8):
        schema, constraint = generators.satisfiable(lambda: generators.form(rng, rng.choice([4, 6, 12])), JsonSchema)
        problem, any_order = oracle.checker(schema), JsonSchema(schema, extra_keys=True)
        required = [key for key in schema["properties"] if key in schema["required"]]
        checks = {key: oracle.checker(field) for key, field in schema["properties"].items()}
        fitting = {key: [each for each in choices if check(json.dumps(each)) is None] for key, check in checks.items()}
        for _ in range(30):
            value = {key: rng.choice(fitting[key]) for key in fitting if key in required or rng.random() < 0.8}
            written, mixed = json.dumps(shuffled(value, rng, required)), json.dumps(shuffled(value, rng))
            is_valid = problem(written) is None
            assert constraint.matches(written) == any_order.matches(mixed) == is_valid, (schema, written, mixed)
            assert len(required) < 2 or not constraint.matches(json.dumps(shuffled(value, rng, required[::-1])))
            valid += is_valid
    assert valid > 10


@pytest.mark.parametrize("seed", range(6))
def test_random_schemas_match_their_own_values_in_any_order(seed, vocabulary):
    rng = random.Random(seed)
    for _ in range(12):
        schema, constraint = generators.satisfiable(
            lambda: generators.schema(rng, 2, "object"), lambda made: JsonSchema(made, extra_keys=True)
        )
        problem = oracle.checker(schema)
        for _ in range(40):
            value = {key: rng.choice([None, True, "a", "ab", 0, 3, -1, 0.5, [], {}]) for key in rng.sample("abc", 3)}
            written = json.dumps(dict(list(value.items())[: rng.randint(0, 3)]))
            assert constraint.matches(written) == (problem(written) is None), (schema, written)


@pytest.mark.parametrize(
    "rule",
    [
        {},
        {"dependentRequired": {"city": ["job"]}},
        {"anyOf": [{"required": ["city", "job"]}, {"required": ["zip"]}]},
        {"oneOf": [{"properties": {"city": {"const": city}}, "required": ["city", "job"]} for city in "xy"]},
        {"if": {"required": ["city"]}} | {side: {"properties": {"job": {}}} for side in ("then", "else")},
        {"additionalProperties": {"type": "string"}, "minProperties": 2, "maxProperties": 4},
    ],
    ids=str,
)
def test_optional_keys_that_a_client_sorted_are_not_lost(rule, folder):
    schema = {"type": "object", "properties": dict.fromkeys(["city", "job", "name"], {"type": "string"})} | rule
    value = {"name": "Ada", "job": "poet", "city": "x"}
    assert scripted(folder, writes(json.dumps(value))).generate(PROMPT, constraint=schema).value == value
    assert not JsonSchema(schema).matches('{"name": "Ada", "job": "poet", "city": "x", "name": "Ada"}')
