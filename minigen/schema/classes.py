"""The schema of a Python type. Pydantic is imported only here, and only once a caller has passed a type.

Pydantic's own schema is not what it validates: its `datetime` needs no zone, and its URLs may have any letters. So the
schema gains two keywords of minigen's own, which are enforced and never shown to a model.
"""

import json
import re
import typing
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple

from minigen.core.errors import ConstraintError
from minigen.core.load import Json
from minigen.schema import intent, spellings

OWN_PATTERN = "x-minigen-pattern"  # stands in for the `pattern` beside it, or else for the `format`
NUMERAL = "x-minigen-number"  # the schema of the number that a string spells
FLAGS = {re.IGNORECASE: "i", re.MULTILINE: "m", re.DOTALL: "s", re.VERBOSE: "x", re.UNICODE: "u"}
BOUNDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}
BOUNDS["multiple_of"] = "multipleOf"


class Described(NamedTuple):
    schema: Any
    parse: Callable[[str], Any]


def is_type(schema: Any) -> bool:
    is_annotation = typing.get_origin(schema) or type(schema).__module__.startswith(("typing", "pydantic"))
    return isinstance(schema, type) or hasattr(schema, "model_json_schema") or bool(is_annotation)


def shown(schema: Any) -> Any:
    """A copy for a model to read."""

    def without_own_keywords(members: Json) -> Json:
        return {key: value for key, value in members.items() if key not in (OWN_PATTERN, NUMERAL)}

    return json.loads(json.dumps(schema), object_hook=without_own_keywords)


def describe(kind: Any) -> Described:
    try:
        if hasattr(kind, "model_json_schema") and not hasattr(kind, "__pydantic_validator__"):
            return Described(kind.model_json_schema(), getattr(kind, "model_validate_json", json.loads))
        import pydantic

        generator = _generator()
        if hasattr(kind, "model_json_schema"):
            return Described(kind.model_json_schema(schema_generator=generator), kind.model_validate_json)
        adapter = kind if isinstance(kind, pydantic.TypeAdapter) else pydantic.TypeAdapter(kind)
        return Described(adapter.json_schema(schema_generator=generator), adapter.validate_json)
    except Exception as error:
        if isinstance(error, ImportError) and error.name == "pydantic":
            raise ConstraintError(f"to use the type {kind!r:.60} as a schema, run: pip install pydantic") from None
        raise ConstraintError(f"{kind!r:.60} has no JSON Schema that minigen can enforce: {error}") from error


def _generator() -> Any:
    """Pydantic's generator, taught what Pydantic validates."""
    from pydantic.json_schema import GenerateJsonSchema

    base: Any = GenerateJsonSchema

    class Generator(base):
        def generate_inner(self, field: Any) -> Json:
            self.check_alias(field.get("validation_alias"))
            schema = super().generate_inner(field)
            if schema.get("format") == "email" and "pattern" not in schema:
                return schema | {OWN_PATTERN: spellings.EMAIL}
            if schema.get("format") == "ipvanyaddress":
                return schema | {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]}
            return schema | _bounds(schema)  # around a union or a validator, bounds keep Pydantic's own names

        def check_alias(self, alias: Any) -> None:
            """A list is an `AliasPath`, or a choice of paths. Pydantic's schema shows only a choice of one step."""
            has_key = not isinstance(alias, list) or any(isinstance(path, list) and len(path) == 1 for path in alias)
            if not has_key and not any(map(self._config.config_dict.get, ["populate_by_name", "validate_by_name"])):
                raise ConstraintError(f"the AliasPath {alias} names no key; set populate_by_name, or nest a model")

        def tagged_union_schema(self, field: Any) -> Json:
            schema = super().tagged_union_schema(field)
            tag = schema.get("discriminator", {}).get("propertyName")  # needed even where it has a default
            return schema | ({"required": [tag]} if tag else {})

        def decimal_schema(self, field: Any) -> Json:
            number = {"type": "number"} | _bounds(field)
            text = {"type": "string", NUMERAL: number}
            digits = spellings.decimal(field.get("max_digits"), field.get("decimal_places"))
            return {"anyOf": [form | {OWN_PATTERN: digits} if digits else form for form in (number, text)]}

        def uuid_schema(self, field: Any) -> Json:
            version = {"pattern": f"^.{{14}}{field['version']}.{{4}}[89ab]"} if field.get("version") else {}
            return {"type": "string", "allOf": [{"format": "uuid"}]} | version  # the outer format gets replaced

        def datetime_schema(self, field: Any) -> Json:
            is_strict = field.get("strict", self._config.strict)
            return super().datetime_schema(field) | {
                OWN_PATTERN: spellings.datetime(field.get("tz_constraint"), is_strict)
            }

        def time_schema(self, field: Any) -> Json:
            return super().time_schema(field) | {OWN_PATTERN: "^" + spellings.time(field.get("tz_constraint")) + "$"}

        def timedelta_schema(self, field: Any) -> Json:
            return {"type": "string", "format": "duration", OWN_PATTERN: spellings.TIMEDELTA}

        def url_schema(self, field: Any) -> Json:
            pattern = spellings.url(field.get("allowed_schemes"), field.get("host_required"))
            return super().url_schema(field) | {OWN_PATTERN: pattern}

        def str_schema(self, field: Any) -> Json:
            """A pattern is for Rust's engine, unless it is compiled or the model asks for Python's."""
            if (pattern := field.get("pattern")) is None:
                return super().str_schema(field)
            if isinstance(pattern, str) and field.get("regex_engine", self._config.regex_engine) != "python-re":
                intent.refuse_foreign_syntax(pattern, is_rust=True)
                return super().str_schema(field) | {OWN_PATTERN: f"(?uw){pattern}"}
            compiled = re.compile(pattern)
            flags = "".join(letter for flag, letter in FLAGS.items() if compiled.flags & flag)
            return super().str_schema(field) | {OWN_PATTERN: f"(?a{flags}){compiled.pattern}"}

        def chain_schema(self, field: Any) -> Json:
            """A pattern around a union or a validator is a later step of a chain, and Pydantic shows only the first."""
            checks = [step["schema"] for step in field["steps"][1:] if step.get("schema", {}).get("type") == "str"]
            schema = super().chain_schema(field)
            return {"allOf": [schema, *map(self.str_schema, checks)]} if checks else schema

        def dict_schema(self, field: Any) -> Json:
            keys = self.as_key(self.generate_inner(field["keys_schema"]), field) if "keys_schema" in field else True
            any_keys = super().dict_schema({name: value for name, value in field.items() if name != "keys_schema"})
            return any_keys if keys in (True, {"type": "string"}) else any_keys | {"propertyNames": keys}

        def as_key(self, schema: Json, field: Any) -> Json | bool:
            """JSON's keys are strings, which Pydantic parses as the type of a dict's keys."""
            if "$ref" in schema:
                schema = self.get_schema_from_definitions(schema["$ref"]) or {}
            if "anyOf" in schema and "type" not in schema:
                return {"anyOf": [self.as_key(option | _bounds(schema), field) for option in schema["anyOf"]]}
            if "enum" in schema or "const" in schema or schema.get("type") == "boolean":
                values = [schema["const"]] if "const" in schema else schema.get("enum", [True, False])
                texts = [value if isinstance(value, str) else json.dumps(value) for value in values]
                return {"enum": [text for text in texts if _is_key(text, field["keys_schema"])]}
            if schema.get("type") in ("integer", "number"):
                return {"type": "string", NUMERAL: schema}
            return schema or True

    return Generator


def _is_key(text: str, keys: Any) -> bool:
    """Which constants Pydantic reads from a key varies with their type, so ask it."""
    from pydantic_core import SchemaError, SchemaValidator, ValidationError, core_schema

    try:
        SchemaValidator(core_schema.dict_schema(keys)).validate_json(json.dumps({text: None}))
    except (SchemaError, ValidationError) as error:
        return isinstance(error, SchemaError)  # it refers to a definition, as an enum that is used twice does
    return True


def _bounds(field: Json) -> Json:
    given = {keyword: field.get(name, field.get(keyword)) for name, keyword in BOUNDS.items()}
    bounds = {keyword: bound for keyword, bound in given.items() if isinstance(bound, int | float | Decimal)}
    return {keyword: float(bound) if isinstance(bound, Decimal) else bound for keyword, bound in bounds.items()}
