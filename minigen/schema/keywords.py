"""The keywords of JSON Schema, drafts 4 to 2020-12, each read into the formulas of `logic.py`.

Every subschema that can apply is read once, when the constraint is built. So whatever is malformed or cannot be
enforced is refused then, with its JSON pointer, and never in the middle of an answer.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

from minigen.automata.pattern import Lean, parse_ecma
from minigen.automata.terms import ANYTHING, EMPTY, Term, Words, all_of, any_of, literals, negate
from minigen.errors import ConstraintError
from minigen.schema.document import Document, Place
from minigen.schema.formats import FORMATS
from minigen.schema.logic import TYPES, UNIQUE, UNKNOWN, Declares, Key, Subschema, at_least, every, has
from minigen.schema.numbers import INTEGER, Above, MultipleOf, canonical, to_decimal
from minigen.schema.strings import Format, MinLength, Pattern, constant

MAX_SUBSCHEMAS = 50_000
MAX_JSON_DEPTH = 900  # a little below what the JSON parser of any supported Python can read
MAX_LOGIC_DEPTH = 64  # of $ref, allOf and the like on one value; arrays and objects may nest without limit
MAX_ONE_OF = 500

# The drafts that know a keyword. It is enforced in any draft, but elsewhere a validator may ignore it.
KNOWN_IN = dict.fromkeys(["const", "contains", "propertyNames"], range(6, 2021)) | {"if": range(7, 2021)}
KNOWN_IN |= dict.fromkeys(["dependentRequired", "dependentSchemas", "unevaluatedProperties"], range(2019, 2021))
KNOWN_IN |= {"prefixItems": range(2020, 2021), "dependencies": range(4, 8)}
APPLY_IN_PLACE = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas"}
REFUSED = {"$dynamicRef", "$recursiveRef", "unevaluatedItems", "unevaluatedProperties"}

Formulas = dict[str, Term]  # by type, as in a Subschema
EVERYTHING: Formulas = dict.fromkeys(TYPES, ANYTHING)


class Reader:
    """One method for each keyword. It gets the keyword's place and its schema's, and returns formulas."""

    def __init__(self, schema: Any) -> None:
        self.document = Document(schema)
        self.draft = self.document.draft or 2020
        self.unique_at: list[str] = []
        self.subschemas: dict[str, tuple[Place, Subschema]] = {}
        self._waiting: list[Place] = []
        self._reading: list[str] = []
        self._done: set[str] = set()

    def read(self) -> Term:
        root = self.later(self.document.root)
        while self._waiting:
            self.now(self._waiting.pop())
        return root

    def later(self, place: Place) -> Term:
        """A member's schema. Reading it can wait, which allows recursion and keeps the stack flat."""
        if isinstance(place.value, bool) or place.value == {}:
            return EMPTY if place.value is False else ANYTHING
        if place.pointer not in self.subschemas:
            if len(self.subschemas) == MAX_SUBSCHEMAS:
                raise place.error(f"the schema has more than {MAX_SUBSCHEMAS} subschemas")
            if place.pointer.count("/") > MAX_JSON_DEPTH:
                raise ConstraintError(f"the schema nests too deeply; the limit is {MAX_JSON_DEPTH} levels")
            self.subschemas[place.pointer] = place, Subschema(object())
            self._waiting.append(place)
        return self.subschemas[place.pointer][1]

    def now(self, place: Place) -> Formulas:
        """A schema that applies to the value at hand."""
        subschema = self.later(place)
        if not isinstance(subschema, Subschema):
            return EVERYTHING if subschema is ANYTHING else {}
        if place.pointer not in self._done:
            if place.pointer in self._reading:
                raise place.error("$ref leads back to the same schema for the same value")
            if len(self._reading) == MAX_LOGIC_DEPTH:
                raise place.error(f"$ref, allOf and the like nest more than {MAX_LOGIC_DEPTH} deep")
            self._reading.append(place.pointer)
            subschema.formulas = self._read_keywords(place)
            self._done.add(self._reading.pop())
        return subschema.formulas

    def _read_keywords(self, schema: Place) -> Formulas:
        found = []
        for keyword in _expect(schema, dict, "a schema must be an object or a boolean"):
            if keyword in KEYWORDS:
                formulas = KEYWORDS[keyword](self, self.document.child(schema, keyword), schema)
                beside_ref = self.draft < 2019 and "$ref" in schema.value and keyword != "$ref"
                if beside_ref or self.draft not in KNOWN_IN.get(keyword, [self.draft]):
                    formulas = {kind: any_of(formulas.get(kind, EMPTY), UNKNOWN) for kind in TYPES}
                found.append(formulas)
        return _all(found)

    def each(self, place: Place, container: type) -> dict[Any, Place]:
        value = _expect(place, container, "expected an object" if container is dict else "expected an array")
        return {key: self.document.child(place, key) for key in (value if container is dict else range(len(value)))}

    def sibling(self, schema: Place, keyword: str, default: Any) -> Place:
        return self.document.child(schema, keyword) if keyword in schema.value else schema._replace(value=default)

    # Any value

    def type(self, place: Place, _: Place) -> Formulas:
        names = place.value if isinstance(place.value, list) else [place.value]
        for name in names:
            if name not in (*TYPES, "integer"):
                raise place.error(f"{name!r} is not a JSON type")
        return ({"number": INTEGER} if "integer" in names else {}) | {name: ANYTHING for name in TYPES if name in names}

    def enum(self, place: Place, _: Place) -> Formulas:
        return _any([_constant(value, place) for value in _expect(place, list, "enum must be an array")])

    def one_of(self, place: Place, _: Place) -> Formulas:
        branches = [self.now(branch) for branch in self.each(place, list).values()]
        return {kind: _exactly_one([branch[kind] for branch in branches if kind in branch], place) for kind in TYPES}

    def conditional(self, place: Place, schema: Place) -> Formulas:
        if "then" not in schema.value and "else" not in schema.value:
            return EVERYTHING
        condition = self.now(place)
        then, otherwise = (self.now(self.sibling(schema, keyword, True)) for keyword in ("then", "else"))
        return _any([_all([condition, then]), _all([_not(condition), otherwise])])

    def reference(self, place: Place, _: Place) -> Formulas:
        _expect(place, str, "$ref must be a string")
        return self.now(self.document.resolve(place))

    def unevaluated(self, place: Place, schema: Place) -> Formulas:
        """With nothing else to evaluate members, these mean additionalProperties and additionalItems."""
        keyword = place.pointer.rpartition("/")[2]
        if keyword.startswith("unevaluated") and self.later(place) is ANYTHING:
            return EVERYTHING
        if keyword.startswith("$") or not schema.value.keys().isdisjoint([*APPLY_IN_PLACE, "contains"]):
            raise place.error(f"{keyword} is not supported here")
        if keyword == "unevaluatedProperties":
            return EVERYTHING if "additionalProperties" in schema.value else self.other_properties(place, schema)
        items = schema.value.get("items", [])
        if not isinstance(items, list) or (items and "additionalItems" in schema.value):
            return EVERYTHING
        prefix = items or self.each(self.sibling(schema, "prefixItems", []), list)
        return _only("array", any_of(self.items_from(len(prefix), place), UNKNOWN))

    # Numbers and strings

    def bound(self, place: Place, schema: Place) -> Formulas:
        keyword = place.pointer.rpartition("/")[2]
        exclusive = keyword.startswith("exclusive")
        if exclusive and isinstance(place.value, bool):  # draft 4's form is a flag on the other keyword
            return EVERYTHING
        exclusive = exclusive or schema.value.get("exclusive" + keyword.capitalize()) is True
        lower = keyword.endswith("inimum")
        above = Above(_number(place), exclusive == lower)
        return _only("number", above if lower else negate(above))

    def multiple_of(self, place: Place, _: Place) -> Formulas:
        if _number(place) <= 0:
            raise place.error("multipleOf must be above 0")
        return _only("number", MultipleOf(to_decimal(place.value)))

    def format(self, place: Place, _: Place) -> Formulas:
        name = _expect(place, str, "format must be a string")
        return _only("string", Format(name)) if name in FORMATS else EVERYTHING

    # Arrays

    def prefix_items(self, place: Place, _: Place) -> Formulas:
        return _only("array", every({index: self.later(item) for index, item in self.each(place, list).items()}))

    def items(self, place: Place, schema: Place) -> Formulas:
        if isinstance(place.value, list):
            rest = self.items_from(len(place.value), self.sibling(schema, "additionalItems", True))
            return _all([self.prefix_items(place, schema), _only("array", rest)])
        prefix = self.each(self.sibling(schema, "prefixItems", []), list) if self.draft == 2020 else {}
        return _only("array", self.items_from(len(prefix), place))

    def items_from(self, start: int, place: Place) -> Term:
        return every(dict.fromkeys(range(start), ANYTHING), self.later(place))

    def contains(self, place: Place, schema: Place) -> Formulas:
        item = self.later(place)
        counted = at_least(_count(self.sibling(schema, "minContains", 1)), item)
        if "maxContains" in schema.value:
            counted = all_of(counted, negate(at_least(_count(self.document.child(schema, "maxContains")) + 1, item)))
        return _only("array", counted if self.draft >= 2019 else all_of(at_least(1, item), any_of(counted, UNKNOWN)))

    def unique_items(self, place: Place, _: Place) -> Formulas:
        if not _expect(place, bool, "uniqueItems must be true or false"):
            return EVERYTHING
        self.unique_at.append(place.pointer)
        return _only("array", UNIQUE)

    # Objects

    def properties(self, place: Place, _: Place) -> Formulas:
        named = {_text(key, place): self.later(child) for key, child in self.each(place, dict).items()}
        return _only("object", all_of(Declares("properties", tuple(named)), every(dict(named.items()))))

    def pattern_properties(self, place: Place, _: Place) -> Formulas:
        patterns = self.each(place, dict)
        rules = [every({}, self.later(child), _pattern(source, child)) for source, child in patterns.items()]
        return _only("object", all_of(Declares("patternProperties", tuple(patterns)), *rules))

    def other_properties(self, place: Place, schema: Place) -> Formulas:
        named, patterns = (
            self.each(self.sibling(schema, key, {}), dict) for key in ("properties", "patternProperties")
        )
        unmatched = negate(any_of(*map(Pattern, patterns)))
        others = self.later(place)
        rule = ANYTHING if others is ANYTHING else every(dict.fromkeys(named, ANYTHING), others, unmatched)
        return _only("object", rule if others is EMPTY else all_of(Declares("additionalProperties", ()), rule))

    def required(self, place: Place, _: Place) -> Formulas:
        keys = [_text(key.value, key) for key in self.each(place, list).values()]
        return _only("object", all_of(Declares("required", tuple(keys)), *map(has, keys)))

    def dependencies(self, place: Place, schema: Place) -> Formulas:
        rules = []
        for key, child in self.each(place, dict).items():
            needed = self.required(child, schema) if isinstance(child.value, list) else self.now(child)
            present = all_of(Declares("required", (_text(key, place),)), has(key), needed.get("object", EMPTY))
            rules.append(any_of(negate(has(key)), present))
        return _only("object", all_of(*rules))


KEYWORDS: dict[str, Callable[[Reader, Place, Place], Formulas]] = {
    "type": Reader.type,
    "enum": Reader.enum,
    "const": lambda _, place, __: _constant(place.value, place),
    "allOf": lambda reader, place, _: _all([reader.now(part) for part in reader.each(place, list).values()]),
    "anyOf": lambda reader, place, _: _any([reader.now(part) for part in reader.each(place, list).values()]),
    "oneOf": Reader.one_of,
    "not": lambda reader, place, _: _not(reader.now(place)),
    "if": Reader.conditional,
    "$ref": Reader.reference,
    **dict.fromkeys(REFUSED, Reader.unevaluated),
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], Reader.bound),
    "multipleOf": Reader.multiple_of,
    "minLength": lambda _, place, __: _only("string", MinLength(_count(place))),
    "maxLength": lambda _, place, __: _only("string", negate(MinLength(_count(place) + 1))),
    "pattern": lambda _, place, __: _only("string", _pattern(place.value, place)),
    "format": Reader.format,
    "prefixItems": Reader.prefix_items,
    "items": Reader.items,
    "contains": Reader.contains,
    "uniqueItems": Reader.unique_items,
    "minItems": lambda _, place, __: _only("array", at_least(_count(place))),
    "maxItems": lambda _, place, __: _only("array", negate(at_least(_count(place) + 1))),
    "properties": Reader.properties,
    "patternProperties": Reader.pattern_properties,
    "additionalProperties": Reader.other_properties,
    "propertyNames": lambda reader, place, _: _only("object", every({}, EMPTY, negate(reader.later(place)))),
    "required": Reader.required,
    "minProperties": lambda _, place, __: _only("object", at_least(_count(place))),
    "maxProperties": lambda _, place, __: _only("object", negate(at_least(_count(place) + 1))),
    **dict.fromkeys(["dependencies", "dependentRequired", "dependentSchemas"], Reader.dependencies),
}


def _only(kind: str, formula: Term) -> Formulas:
    """A keyword about one type says nothing of the others."""
    return EVERYTHING | {kind: formula}


def _all(parts: list[Formulas]) -> Formulas:
    if len(parts) == 1:
        return parts[0]
    kinds = set(TYPES).intersection(*parts)
    return {kind: all_of(*[part[kind] for part in parts]) for kind in kinds}


def _any(parts: list[Formulas]) -> Formulas:
    return {kind: any_of(*[part[kind] for part in parts if kind in part]) for kind in set().union(*parts)}


def _not(formulas: Formulas) -> Formulas:
    return {kind: negate(formulas.get(kind, EMPTY)) for kind in TYPES}


def _exactly_one(branches: list[Term], place: Place) -> Term:
    branches = [branch for branch in branches if branch is not EMPTY]
    listed = [word for branch in branches if isinstance(branch, Words) for word in branch.options]
    if all(isinstance(branch, Words) for branch in branches) and len(set(listed)) == len(listed):
        return any_of(*branches)
    if len(branches) > MAX_ONE_OF:
        raise place.error(f"oneOf has more than {MAX_ONE_OF} branches of one type")
    rivals = list(map(negate, branches))
    return any_of(*(all_of(branch, *rivals[:index], *rivals[index + 1 :]) for index, branch in enumerate(branches)))


def _constant(value: Any, place: Place) -> Formulas:
    if value is None:
        return {"null": ANYTHING}
    if isinstance(value, bool):
        return {"boolean": literals(str(value).lower())}
    if isinstance(value, str):
        return {"string": constant(_text(value, place))}
    if not isinstance(value, list | dict):
        return {"number": literals(canonical(_number(place._replace(value=value))))}
    members: dict[Key, Term] = {}
    for key, member in enumerate(value) if isinstance(value, list) else value.items():
        members[key] = subschema = Subschema(object())
        subschema.formulas = _constant(member, place)
    if isinstance(value, list):
        return {"array": all_of(every(members, EMPTY), at_least(len(value)))}
    keys = tuple(_text(key, place) for key in value)
    return {"object": all_of(Declares("properties", keys), every(members, EMPTY), *map(has, keys))}


def _expect(place: Place, kind: type, problem: str) -> Any:
    if not isinstance(place.value, kind):
        raise place.error(f"{problem}, not {place.value!r:.40}")
    return place.value


def _text(value: Any, place: Place) -> str:
    if not isinstance(value, str) or (not value.isascii() and any("\ud800" <= char <= "\udfff" for char in value)):
        raise place.error(f"expected a string of Unicode characters, not {value!r:.40}")
    return value


def _number(place: Place) -> float:
    if type(place.value) not in (int, float) or not abs(place.value) <= sys.float_info.max:
        raise place.error(f"expected a finite number, not {place.value!r:.40}")
    return place.value


def _count(place: Place) -> int:
    if _number(place) < 0 or place.value != math.floor(place.value):
        raise place.error(f"expected a whole number of 0 or more, not {place.value}")
    return min(int(place.value), 2**53)


def _pattern(source: Any, place: Place) -> Term:
    try:
        parse_ecma(_text(source, place), Lean.SURELY)
    except ConstraintError as error:
        raise place.error(f"pattern: {error}") from None
    return Pattern(source)
