"""The schema of a Pydantic class, without importing Pydantic."""

import inspect
from typing import Any


def schema_of(model: Any) -> Any:
    """Pydantic describes a Decimal more loosely than it validates one, so its generator is taught the rest."""
    generator = inspect.signature(model.model_json_schema).parameters.get("schema_generator")
    if generator is None or not hasattr(generator.default, "decimal_schema"):
        return model.model_json_schema()
    stricter = type("Generator", (generator.default,), {"decimal_schema": lambda _, field: _decimal(field)})
    return model.model_json_schema(schema_generator=stricter)


def _decimal(field: dict[str, Any]) -> dict[str, Any]:
    names = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}
    names["multiple_of"] = "multipleOf"
    bounds = {keyword: float(field[name]) for name, keyword in names.items() if field.get(name) is not None}
    digits = field.get("max_digits")
    places = field.get("decimal_places", None if digits is None else digits // 2)
    size: dict[str, float] = {} if places is None else {"multipleOf": float(f"1e-{places}")}
    if digits is not None:
        size |= {"exclusiveMinimum": -(10 ** (digits - places)), "exclusiveMaximum": 10 ** (digits - places)}
    number = {"type": "number", "allOf": [bounds, size]}
    whole = 20 if digits is None else digits - places
    fraction = "" if places == 0 else rf"(\.\d{{1,{places or 20}}})?"
    text = {"type": "string", "pattern": rf"^-?\d{{1,{whole}}}{fraction}$"}
    return {"anyOf": [number, text]} if whole > 0 and not bounds else number  # a pattern cannot hold the bounds
