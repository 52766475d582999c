"""The schema of a Pydantic class, without importing Pydantic."""

import inspect
from typing import Any


def schema_of(model: Any) -> Any:
    """Pydantic describes some types more loosely than it validates them, so its generator is taught the rest."""
    parameter = inspect.signature(model.model_json_schema).parameters.get("schema_generator")
    base: Any = parameter and parameter.default
    if not hasattr(base, "decimal_schema"):
        return model.model_json_schema()

    class Generator(base):
        def decimal_schema(self, field: Any) -> Any:
            return _decimal(field)

        def uuid_schema(self, field: Any) -> Any:
            version = {"pattern": f"^.{{14}}{field['version']}.{{4}}[89ab]"} if field.get("version") else {}
            return {"type": "string", "allOf": [{"format": "uuid"}]} | version  # the outer format gets replaced

        def dict_schema(self, field: Any) -> Any:
            has_integer_keys = field.get("keys_schema", {}).get("type") == "int"
            keys = {"propertyNames": {"pattern": "^(0|-?[1-9][0-9]{0,17})$"}} if has_integer_keys else {}
            return super().dict_schema(field) | keys

    return model.model_json_schema(schema_generator=Generator)


def _decimal(field: dict[str, Any]) -> dict[str, Any]:
    names = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}
    names["multiple_of"] = "multipleOf"
    bounds = {keyword: float(field[name]) for name, keyword in names.items() if field.get(name) is not None}
    digits = field.get("max_digits")
    places = field.get("decimal_places", None if digits is None else digits // 2)
    size: dict[str, float] = {} if places is None else {"multipleOf": float(f"1e-{places}")}
    if digits is not None:
        size |= {"exclusiveMinimum": -(10 ** (digits - places)), "exclusiveMaximum": 10 ** (digits - places)}
    number: dict[str, Any] = {"type": "number", "allOf": [bounds, size]}
    whole = 20 if digits is None else digits - places
    if whole == 0:
        number["not"] = {"const": 0}  # Pydantic counts that as a whole digit
    fraction = "" if places == 0 else rf"(\.\d{{1,{places or 20}}})?"
    text = {"type": "string", "pattern": rf"^-?\d{{1,{whole}}}{fraction}$"}
    return {"anyOf": [number, text]} if whole > 0 and not bounds else number  # a pattern cannot hold the bounds
