"""What a schema expects at each place of a value: a record, a list, a quote, or something else.

A shape only guides the reading. Whether a value fits is always left to the constraint.
"""

import json
import math
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from minigen.automata.pattern import Approximation, parse_ecma
from minigen.constraint import JsonSchema
from minigen.constraint.json_schema import ArgumentsSchema
from minigen.core.errors import ConstraintError
from minigen.core.load import Json
from minigen.core.terms import derive_all
from minigen.schema.classes import NUMERAL
from minigen.schema.document import MAPS_OF_SCHEMAS, Document, Place

MAX_RATING_RANGE = 10
CONVERTED = ("date-time", "date", "time", "number")
UNIONS = {"anyOf", "oneOf"}
# Under one of these, an object's fields depend on each other, so it cannot be read field by field.
TIES = {*UNIONS, "if", "not", "enum", "const", "minProperties", "maxProperties", "patternProperties", "propertyNames"}
TIES |= {"dependencies", "dependentRequired", "dependentSchemas"}
HOLDS_SCHEMAS = {*UNIONS, "allOf", "not", "if", "then", "else", "items", "prefixItems", "additionalItems", "contains"}
HOLDS_SCHEMAS |= {"additionalProperties", "propertyNames", "unevaluatedItems", "unevaluatedProperties", NUMERAL}


@dataclass(frozen=True, eq=False)
class Shape:
    source: Any  # the subschema
    preamble: Json  # the `$defs` and `$schema` with which any subschema can stand alone
    settings: Json  # those of the JsonSchema
    may_quote: bool
    outer: tuple[Json, ...] = ()  # the keywords of the shapes around this one

    @classmethod
    def of(cls, constraint: JsonSchema, quote: bool) -> "Shape":
        document = Document(constraint._schema)
        preamble: Json = {"$schema": constraint._schema["$schema"]} if document.draft else {}
        source = _relocated(document, document.root, preamble.setdefault("$defs", {}))
        return cls(source, preamble, constraint._settings, quote)

    def constraint(self, schema: Json) -> JsonSchema:
        return JsonSchema(schema | self.preamble, **self.settings)

    def fits(self, text: str) -> bool:
        return self._constraint is not None and self._constraint.matches(text)

    def fits_string(self, string: str) -> bool:
        return self.fits(json.dumps(string, ensure_ascii=False))

    @cached_property
    def is_nullable(self) -> bool:
        return self.fits("null")

    @cached_property
    def _constraint(self) -> JsonSchema | None:
        try:
            return ArgumentsSchema({"allOf": [self.source]} | self.preamble, extra_keys=self.settings["extra_keys"])
        except ConstraintError:  # nothing fits, as a schema may say of a part that is optional
            return None

    @cached_property
    def keywords(self) -> Json:
        return _flattened(self.source, self.preamble["$defs"])

    @cached_property
    def fields(self) -> dict[str, "Shape"]:
        return {key: self._inner(schema) for key, schema in self.keywords.get("properties", {}).items()}

    @cached_property
    def item(self) -> "Shape":
        """The shape of whatever `properties` or a tuple's prefix does not describe."""
        names = ("additionalItems", "items", "additionalProperties")
        return self._inner(next((self.keywords[name] for name in names if name in self.keywords), True))

    @cached_property
    def branches(self) -> list["Shape"]:
        common = {name: value for name, value in self.keywords.items() if name not in UNIONS}
        options = self.keywords.get("anyOf") or self.keywords.get("oneOf", [])
        return [replace(self, source={"allOf": [common, option]}) for option in options]

    def at(self, step: str | int) -> "Shape":
        if isinstance(step, int):
            return self._inner(self.prefix[step]) if step < len(self.prefix) else self.item
        patterns = self.keywords.get("patternProperties", {})
        matching = (self._inner(patterns[pattern]) for pattern in patterns if _is_found(pattern, step))
        return self.fields.get(step) or next(matching, self.item)

    def narrowed(self, text: str) -> "Shape":
        """The branch of a union that this JSON takes. A label wins over a free string."""
        taken = [branch.narrowed(text) for branch in self.branches if branch.fits(text)]
        return min(taken, key=lambda branch: branch.is_quote, default=self)

    def requires(self, key: str) -> bool:
        return key in self.keywords.get("required", ())

    def may_lack(self, key: str) -> bool:
        return not self.requires(key) or self.at(key).is_nullable

    def is_a(self, kind: str) -> bool:
        return self.keywords.get("type") in (kind, [kind], [kind, "null"], ["null", kind])

    @property
    def prefix(self) -> list[Any]:
        items = self.keywords.get("prefixItems", self.keywords.get("items"))
        return items if isinstance(items, list) else []

    @property
    def is_recursive(self) -> bool:
        return self.keywords in self.outer

    @property
    def is_record(self) -> bool:
        """Whether this is an object whose keys are known, and whose fields are independent."""
        keys_known = not self.keywords.get("additionalProperties")
        keys_known &= self.fields.keys() >= set(self.keywords.get("required", ()))
        return bool(self.fields) and keys_known and TIES.isdisjoint(self.keywords) and not self.is_recursive

    @property
    def is_list(self) -> bool:
        is_array = self.is_a("array") or "items" in self.keywords
        return is_array and not self.prefix and TIES.isdisjoint(self.keywords) and not self.is_recursive

    @cached_property
    def is_judgement(self) -> bool:
        """Whether the model writes this freely, as it does a label or a rating, which a text says in other words."""
        lowest = self.keywords.get("minimum", self.keywords.get("exclusiveMinimum", -math.inf) + 1)
        highest = self.keywords.get("maximum", self.keywords.get("exclusiveMaximum", math.inf) - 1)
        is_rating = self.is_a("integer") and highest - lowest <= MAX_RATING_RANGE
        is_label = self.is_a("boolean") or "enum" in self.keywords or "const" in self.keywords
        return is_rating or is_label or not self.may_quote or self.keywords.get("x-quote") is False

    @property
    def is_quote(self) -> bool:
        """Whether a string here must stand in the text."""
        return not self.is_judgement and not self.kinds

    @cached_property
    def kinds(self) -> tuple[str, ...]:
        """What code converts the words to, if the value can be nothing but a number, a date or a time."""
        if self.is_judgement:
            return ()
        if self.branches:
            found = [kind for branch in self.branches if not branch.is_a("null") for kind in branch.kinds or [None]]
        else:
            types = self.keywords.get("type")
            of_type: dict[Any, Any] = {
                "integer": "number",
                "string": "number" if self.is_decimal else self.keywords.get("format"),
            }
            found = [
                of_type.get(name, name) for name in (types if isinstance(types, list) else [types]) if name != "null"
            ]
        return tuple(kind for kind in CONVERTED if kind in found) if set(found) <= set(CONVERTED) else ()

    @cached_property
    def is_decimal(self) -> bool:
        return NUMERAL in self.keywords or any(branch.is_decimal for branch in self.branches)

    @property
    def is_only_quote(self) -> bool:
        return self.is_quote and self.is_a("string")

    @property
    def is_only_labels(self) -> bool:
        """Whether this holds just judgements."""
        return all(field.is_only_labels for field in self.fields.values()) if self.is_record else self.is_judgement

    def _inner(self, source: Any) -> "Shape":
        return replace(self, source=source, may_quote=not self.is_judgement, outer=(*self.outer, self.keywords))


def _is_found(pattern: str, key: str) -> bool:
    return derive_all(parse_ecma(pattern, Approximation.UNDER), map(ord, key)).nullable


def _relocated(document: Document, place: Place, definitions: Json) -> Any:
    """A copy of a subschema whose references all point into `definitions`, which is filled on the way."""
    if isinstance(place.value, list):
        return [_relocated(document, document.child(place, index), definitions) for index in range(len(place.value))]
    if not isinstance(place.value, dict):
        return place.value
    copy: Json = {}
    for keyword, value in place.value.items():
        inner = document.child(place, keyword)
        if keyword == "$ref":
            target = document.resolve(inner)
            name = re.sub(r"\W", lambda sign: f"-{ord(sign[0]):x}", target.pointer, flags=re.ASCII) or "root"
            if name not in definitions:
                definitions[name] = True  # so that a reference back to it ends here
                definitions[name] = _relocated(document, target, definitions)
            copy[keyword] = f"#/$defs/{name}"
        elif keyword in ("$defs", "definitions", "$schema", "$id", "id", "$anchor"):
            continue
        elif keyword in MAPS_OF_SCHEMAS:
            copy[keyword] = {key: _relocated(document, document.child(inner, key), definitions) for key in value}
        else:
            copy[keyword] = _relocated(document, inner, definitions) if keyword in HOLDS_SCHEMAS else value
    return copy


def _flattened(schema: Any, definitions: Json) -> Json:
    """The keywords of a subschema, with those behind `$ref`, `allOf` and "this or null", in the schema's order."""
    flat: Json = {}
    for keyword, value in schema.items() if isinstance(schema, dict) else ():
        if keyword == "$ref":
            parts = [_flattened(definitions[value.removeprefix("#/$defs/")], definitions)]
        elif keyword == "allOf":
            parts = [_flattened(part, definitions) for part in value]
        elif keyword in UNIONS and len(value) == 2 and {"type": "null"} in value:
            other = _flattened(value[1 - value.index({"type": "null"})], definitions)
            parts = [other | {"type": [other["type"], "null"]} if isinstance(other.get("type"), str) else other]
        else:
            parts = [{keyword: value}]
        for part in parts:
            flat = _both(flat, part)
    return flat


def _both(first: Json, second: Json) -> Json:
    both = first | second
    if "required" in first and "required" in second:
        both["required"] = list(dict.fromkeys(first["required"] + second["required"]))
    if "properties" in first and "properties" in second:
        ours, theirs = first["properties"], second["properties"]
        shared = {key: {"allOf": [ours[key], theirs[key]]} for key in ours if key in theirs}
        both["properties"] = ours | theirs | shared
    return both
