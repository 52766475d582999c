import datetime
import enum
import uuid
from decimal import Decimal
from typing import Annotated, Literal

import pydantic
import pytest
from pydantic import UUID4, BaseModel, Field, field_validator

from minigen import JsonSchema, Request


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
    site: pydantic.HttpUrl


class Keyed(BaseModel):
    by_count: dict[pydantic.PositiveInt, None] = Field(min_length=1, max_length=2)
    by_weight: dict[float, None] = Field(min_length=1, max_length=2)
    by_flag: dict[bool, None] = Field(min_length=1)
    by_level: dict[Level, None] = Field(min_length=1)


@pytest.mark.parametrize("model", [Home, Collections, Tree, Record, Product, LooselyDescribed, Keyed])
def test_the_value_is_an_instance(model, engine):
    constraint = JsonSchema(model)
    requests = [Request("?", constraint=constraint, max_tokens=250, temperature=2, seed=seed) for seed in range(8)]
    for result in engine.generate_batch(requests):
        assert isinstance(result.value, model), result


def test_a_validator_that_objects_is_an_error_that_keeps_the_text(engine):
    class Picky(BaseModel):
        flag: bool

        @field_validator("flag")
        @classmethod
        def never(cls, _):
            raise ValueError("not today")

    result = engine.generate("?", constraint=JsonSchema(Picky))
    assert result.finish_reason == "error" and "not today" in result.error and JsonSchema(Picky).matches(result.text)
