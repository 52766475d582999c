import copy
import dataclasses
import datetime
import enum
import re
import uuid
from decimal import Decimal
from typing import Annotated, Literal

import pydantic
import pytest
from pydantic import UUID4, BaseModel, Field, field_validator
from typing_extensions import TypedDict

from minigen import ConstraintError, JsonSchema, Request
from tests.generators import heavy


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    bark: str | None = None
    kind: Literal["dog"]


class Home(BaseModel):
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]] = Field(min_length=1)
    colour: Colour


class Collections(BaseModel):
    colours: set[Colour]
    numbers: set[float] = Field(min_length=2)
    pair: tuple[int, bool]
    counts: dict[str, int]
    names: dict[int, bool] = Field(min_length=1)


class Tree(BaseModel):
    value: float = Field(gt=0, lt=1)
    children: list["Tree"] = []


class Record(BaseModel):
    day: datetime.date
    moment: datetime.datetime
    span: datetime.timedelta
    id: uuid.UUID
    key: UUID4


class Product(BaseModel):
    amount: Decimal
    price: Decimal = Field(max_digits=5, decimal_places=2, gt=0)
    rate: Decimal = Field(max_digits=4)
    code: str = Field(pattern=r"^[A-Z]{2}-\d+$", max_length=6)
    step: int = Field(multiple_of=5, lt=0)


class Fish(BaseModel):
    kind: Literal["fish"] = "fish"
    fins: int


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class LooselyDescribed(BaseModel):
    pet: Fish | Cat = Field(discriminator="kind")
    score: int | float = Field(ge=1, le=5)
    checked: Annotated[int, pydantic.AfterValidator(abs), Field(gt=1, lt=5)]
    local: pydantic.NaiveDatetime
    address: pydantic.IPvAnyAddress


class Keyed(BaseModel):
    by_count: dict[pydantic.PositiveInt, None] = Field(min_length=1, max_length=2)
    by_weight: dict[float, None] = Field(min_length=1, max_length=2)
    by_flag: dict[bool, None] = Field(min_length=1)
    by_level: dict[Level, None] = Field(min_length=1)


@pytest.mark.parametrize("model", [Home, Keyed, *heavy(Collections, Tree, Record, Product, LooselyDescribed)])
def test_the_value_is_an_instance(model, engine):
    constraint = JsonSchema(model)
    requests = [Request("?", constraint=constraint, max_tokens=250, temperature=2, seed=seed) for seed in range(8)]
    for result in engine.generate_batch(requests):
        assert isinstance(result.value, model), result


@dataclasses.dataclass
class Snapshot:
    x: int
    colour: Colour


class Row(TypedDict):
    name: Literal["a", "b"]


def text_field(pattern, kind=str):
    return Annotated[kind, Field(pattern=pattern)]


@pytest.mark.parametrize(
    "kind",
    [
        Snapshot,
        Row,
        Colour,
        bool,
        Literal["yes", 2],
        Cat | None,
        tuple[int, Colour],
        list[Cat],
        text_field("^a{2}$", Annotated[str, pydantic.BeforeValidator(str)] | None),
        text_field(re.compile("^[^a-z]$", re.IGNORECASE)),
        text_field(re.compile("^a b$", re.VERBOSE)),
    ],
    ids=str,
)
def test_any_type_that_pydantic_takes(kind, engine):
    constraint, adapter = copy.deepcopy(JsonSchema(kind)), pydantic.TypeAdapter(kind)
    requests = [Request("?", constraint=constraint, max_tokens=40, temperature=2, seed=seed) for seed in range(4)]
    for result in engine.generate_batch(requests):
        assert result.error is None and result.value == adapter.validate_json(result.text), result


KEYS = ["", "a", "xy", "red", "true", "null", "0", "-0", "1", "2", "3", "10", "-1", "-20", "1.5", "1.25", "2020-01-31"]


@pytest.mark.parametrize(
    "key",
    [
        Decimal,
        Annotated[Decimal, Field(decimal_places=1, gt=0)],
        Literal[1, 2],
        Literal["a", 1],
        pydantic.NegativeInt,
        Annotated[int, Field(ge=2, le=10, multiple_of=2)],
        Annotated[float, Field(lt=2)],
        Annotated[int, pydantic.AfterValidator(abs), Field(gt=1)],
        int | bool,
        int | None,
        Colour,
        Level,
        datetime.date,
        text_field("^x"),
    ],
    ids=str,
)
def test_the_keys_of_a_dict_are_those_that_pydantic_reads(key):
    kind = tuple[dict[key, None], key | None]  # an enum that is used twice becomes a reference

    def is_valid(text):
        try:
            return bool(pydantic.TypeAdapter(kind).validate_json(text))
        except pydantic.ValidationError:
            return False

    texts = [f'[{{"{text}":null}},null]' for text in KEYS]
    generated, valid = list(filter(JsonSchema(kind).matches, texts)), list(filter(is_valid, texts))
    assert set(generated) <= set(valid) and bool(generated) == bool(valid)


@pytest.mark.parametrize("pattern", ["^[[:alpha:]]+$", "^[a-z&&[^b]]$", "^[a-z--b]$", "^[a[0-9]]$", r"\<a"])
def test_a_pattern_that_pydantic_reads_otherwise_is_refused(pattern):
    with pytest.raises(ConstraintError, match="different validators"):
        JsonSchema(text_field(pattern))


def test_a_type_nests_no_deeper_than_pydantic_reads():
    constraint = JsonSchema(list)
    deepest = max(depth for depth in range(1, 260) if constraint.matches("[" * depth + "]" * depth))
    assert deepest > 100 and constraint._parse("[" * deepest + "1" + "]" * deepest)


def test_a_type_without_a_schema_is_refused():
    with pytest.raises(ConstraintError, match="has no JSON Schema"):
        JsonSchema(type("Opaque", (), {}))


def test_a_validator_that_objects_is_an_error_that_keeps_the_text(engine):
    class Picky(BaseModel):
        flag: bool

        @field_validator("flag")
        @classmethod
        def never(cls, _):
            raise ValueError("not today")

    result = engine.generate("?", constraint=JsonSchema(Picky))
    assert result.finish_reason == "error" and "not today" in result.error and JsonSchema(Picky).matches(result.text)
