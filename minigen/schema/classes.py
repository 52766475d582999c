"""The schema of a Pydantic class, without importing Pydantic."""

import inspect
import re
from decimal import Decimal
from typing import Any

from minigen.schema.formats import LOCAL_DATE_TIME

BOUNDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}
BOUNDS["multiple_of"] = "multipleOf"
HOST_AND_PORT = r"([a-z0-9]+(-[a-z0-9]+)*\.)*[a-z][a-z0-9]*(-[a-z0-9]+)*(:\d{1,4})?"

Json = dict[str, Any]


def schema_of(model: Any) -> Any:
    """Pydantic describes some types more loosely than it validates them, so its generator is taught the rest."""
    parameter = inspect.signature(model.model_json_schema).parameters.get("schema_generator")
    base: Any = parameter and parameter.default
    if not hasattr(base, "decimal_schema"):
        return model.model_json_schema()

    class Generator(base):
        def generate_inner(self, field: Any) -> Json:
            schema = super().generate_inner(field)
            if schema.get("format") == "ipvanyaddress":
                return schema | {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]}
            return schema | _bounds(schema)  # around a union or a validator, bounds keep Pydantic's own names

        def tagged_union_schema(self, field: Any) -> Json:
            schema = super().tagged_union_schema(field)
            tag = schema.get("discriminator", {}).get("propertyName")  # needed even where it has a default
            return schema | ({"required": [tag]} if tag else {})

        def decimal_schema(self, field: Any) -> Json:
            return _decimal(field)

        def uuid_schema(self, field: Any) -> Json:
            version = {"pattern": f"^.{{14}}{field['version']}.{{4}}[89ab]"} if field.get("version") else {}
            return {"type": "string", "allOf": [{"format": "uuid"}]} | version  # the outer format gets replaced

        def datetime_schema(self, field: Any) -> Json:
            naive = {"type": "string", "pattern": f"^{LOCAL_DATE_TIME}$"}
            return naive if field.get("tz_constraint") == "naive" else super().datetime_schema(field)

        def url_schema(self, field: Any) -> Json:
            schemes = "|".join(map(re.escape, field.get("allowed_schemes") or ()))
            web = {"pattern": f"^({schemes})://{HOST_AND_PORT}([/?#].*)?$"} if "http" in schemes else {}
            return super().url_schema(field) | web

        def dict_schema(self, field: Any) -> Json:
            keys = _keys(field.get("keys_schema", {}))
            return super().dict_schema(field) | ({"propertyNames": keys} if keys else {})

    return model.model_json_schema(schema_generator=Generator)


def _bounds(field: Json) -> Json:
    given = {keyword: field.get(name) for name, keyword in BOUNDS.items()}
    return {keyword: float(bound) for keyword, bound in given.items() if isinstance(bound, int | float | Decimal)}


def _keys(field: Json) -> Json | None:
    """JSON's keys are strings, which Pydantic parses as the type of a dict's keys."""
    if field.get("type") == "bool":
        return {"enum": ["true", "false"]}
    if field.get("type") == "enum":
        return {"enum": [str(member.value) for member in field["members"]]}
    if field.get("type") not in ("int", "float"):
        return None
    lowest: Any = field.get("ge", field.get("gt", -1))
    zero_or_sign = "0|-?" if lowest < 0 else "0|" if field.get("ge") == 0 else ""
    fraction = r"(\.\d{1,15})?" if field["type"] == "float" else ""
    return {"pattern": rf"^({zero_or_sign}[1-9]\d{{0,17}}){fraction}$"}


def _decimal(field: Json) -> Json:
    bounds = _bounds(field)
    digits = field.get("max_digits")
    places = field.get("decimal_places", None if digits is None else digits // 2)
    size: dict[str, float] = {} if places is None else {"multipleOf": float(f"1e-{places}")}
    if digits is not None:
        size |= {"exclusiveMinimum": -(10 ** (digits - places)), "exclusiveMaximum": 10 ** (digits - places)}
    number: Json = {"type": "number", "allOf": [bounds, size]}
    whole = 20 if digits is None else digits - places
    if whole == 0:
        number["not"] = {"const": 0}  # Pydantic counts that as a whole digit
    fraction = "" if places == 0 else rf"(\.\d{{1,{places or 20}}})?"
    text = {"type": "string", "pattern": rf"^-?\d{{1,{whole}}}{fraction}$"}
    return {"anyOf": [number, text]} if whole > 0 and not bounds else number  # a pattern cannot hold the bounds
