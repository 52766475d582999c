"""The keywords of JSON Schema, drafts 4 to 2020-12, each read into a formula over the facts of `logic.py`.

Every subschema that can apply is read once, when the constraint is built. So whatever is malformed or cannot be
enforced is refused then, with its JSON pointer, and never in the middle of an answer.
"""

import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

from minigen.automata.completions import ANY_BYTES, NO_MATCH
from minigen.automata.encoding import Encoding
from minigen.automata.pattern import Approximation, parse_ecma
from minigen.core.errors import ConstraintError
from minigen.schema import intent
from minigen.schema.branches import exactly_one
from minigen.schema.classes import NUMERAL, OWN_PATTERN
from minigen.schema.document import Document, Place
from minigen.schema.formats import FORMATS
from minigen.schema.formulas import FALSE, TRUE, UNKNOWN, Constants, Formula, and_, not_, or_
from minigen.schema.logic import TYPES, Declares, ExactlyOne, Key, Member, Pattern, Subschema, at_least, every, has
from minigen.schema.numbers import INTEGER, Above, MultipleOf, canonical, to_decimal
from minigen.schema.strings import Format, MinLength, Numeral, string_term
from minigen.schema.unique import UNIQUE

MAX_SUBSCHEMAS = 50_000
MAX_JSON_DEPTH = 900  # a little below what the JSON parser of any supported Python can read
MAX_LOGIC_DEPTH = 64  # of $ref, allOf and the like on one value


# The drafts that know a keyword. It is enforced in any draft, but elsewhere a validator may ignore it.
KNOWN_IN = dict.fromkeys(["const", "contains", "propertyNames"], range(6, 2021)) | {"if": range(7, 2021)}
KNOWN_IN |= dict.fromkeys(["dependentRequired", "dependentSchemas", "unevaluatedProperties"], range(2019, 2021))
KNOWN_IN |= {"prefixItems": range(2020, 2021), "dependencies": range(4, 8)}
APPLY_IN_PLACE = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas"}
REFUSED = {"$dynamicRef", "$recursiveRef", "unevaluatedItems", "unevaluatedProperties"}

Formulas = dict[str, Formula]  # by type, as in a Subschema
EVERYTHING: Formulas = dict.fromkeys(TYPES, TRUE)


class SchemaReader:
    """One method for each keyword. It gets the keyword's place and its schema's, and returns formulas.

    Unless `literally`, a schema is read as its author means it.
    """

    def __init__(self, schema: Any, literally: bool) -> None:
        self.literally = literally
        self.document = Document(schema)
        self.draft = self.document.draft or 2020
        self.unique_at: list[Place] = []
        self.subschemas: dict[str, tuple[Place, Subschema]] = {}
        self._waiting: list[Place] = []
        self._in_progress: list[str] = []
        self._done: set[str] = set()

    def read(self) -> Formula:
        root = self.later(self.document.root)
        while self._waiting:
            self.now(self._waiting.pop())
        return root

    def later(self, place: Place) -> Formula:
        """A member's schema. Reading it can wait, which allows recursion and keeps the stack flat."""
        if isinstance(place.value, bool) or place.value == {}:
            return FALSE if place.value is False else TRUE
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
            return EVERYTHING if subschema is TRUE else {}
        if place.pointer not in self._done:
            if place.pointer in self._in_progress:
                raise place.error("$ref leads back to the same schema for the same value")
            if len(self._in_progress) == MAX_LOGIC_DEPTH:
                raise place.error(f"$ref, allOf and the like nest more than {MAX_LOGIC_DEPTH} deep")
            self._in_progress.append(place.pointer)
            subschema.formulas = self._read_keywords(place)
            if not self.literally:
                self._read_intent(place, subschema)
            self._done.add(self._in_progress.pop())
        return subschema.formulas

    def _read_keywords(self, schema: Place) -> Formulas:
        found, keywords = [], _expect(schema, dict, "a schema must be an object or a boolean")
        replaced = "pattern" if "pattern" in keywords else "format"
        for keyword in keywords:
            if keyword in KEYWORDS and not (keyword == replaced and OWN_PATTERN in keywords):
                formulas = KEYWORDS[keyword](self, self.document.child(schema, keyword), schema)
                beside_ref = self.draft < 2019 and "$ref" in schema.value and keyword != "$ref"
                if beside_ref or self.draft not in KNOWN_IN.get(keyword, [self.draft]):
                    formulas = {kind: or_(formulas.get(kind, FALSE), UNKNOWN) for kind in TYPES}
                found.append(formulas)
        return _all(found)

    def _read_intent(self, schema: Place, subschema: Subschema) -> None:
        if schema.value.keys().isdisjoint(["type", "enum", "const"]):
            parts = [intent.spoken_of(schema.value), *self._intents_under(schema, "$ref")]
            parts += self._intents_under(schema, "allOf")
            alternatives = (self._intents_under(schema, keyword) for keyword in ("anyOf", "oneOf"))
            subschema.intent = intent.of_all(*parts, *[intent.of_some(*options) for options in alternatives])
        else:
            kinds = frozenset(kind for kind, formula in subschema.formulas.items() if formula is not FALSE)
            subschema.intent = intent.Intent(kinds, stated=True)
        if schema.value.get("nullable") is True and not self.document.draft:  # OpenAPI's keyword
            subschema.formulas = subschema.formulas | {"null": TRUE}
            subschema.intent = intent.of_some(subschema.intent, intent.Intent(frozenset(["null"])))

    def _intents_under(self, schema: Place, keyword: str) -> list[intent.Intent]:
        if keyword not in schema.value:
            return []
        place = self.document.child(schema, keyword)
        places = [self.document.resolve(place)] if keyword == "$ref" else self.each(place, list).values()
        found = [self.later(place) for place in places if place.value is not False]
        return [part.intent if isinstance(part, Subschema) else intent.NO_INTENT for part in found]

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
        return ({"number": INTEGER} if "integer" in names else {}) | {name: TRUE for name in TYPES if name in names}

    def enum(self, place: Place, _: Place) -> Formulas:
        values = _expect(place, list, "enum must be an array")
        texts = frozenset(_text(value, place) for value in values if isinstance(value, str))
        others = [_constant(value, place) for value in values if not isinstance(value, str)]
        return _any([{"string": Constants(texts) if texts else FALSE}, *others])

    def one_of(self, place: Place, _: Place) -> Formulas:
        branches = [self.now(branch) for branch in self.each(place, list).values()]
        return {kind: _exactly_one([branch.get(kind, FALSE) for branch in branches], kind) for kind in TYPES}

    def conditional(self, place: Place, schema: Place) -> Formulas:
        if "then" not in schema.value and "else" not in schema.value:
            return EVERYTHING
        condition = self.now(place)
        then, otherwise = (self.now(self.sibling(schema, keyword, True)) for keyword in ("then", "else"))
        return _any([_all([condition, then]), _all([_not(condition), otherwise])])

    def reference(self, place: Place, _: Place) -> Formulas:
        _expect(place, str, "$ref must be a string")
        for pointer in self._in_progress:
            self.subschemas[pointer][1].has_ref = True
        return self.now(self.document.resolve(place))

    def unevaluated(self, place: Place, schema: Place) -> Formulas:
        """With nothing else to evaluate members, these mean additionalProperties and additionalItems."""
        keyword = place.pointer.rpartition("/")[2]
        if keyword.startswith("unevaluated") and self.later(place) is TRUE:
            return EVERYTHING
        if keyword.startswith("$") or not schema.value.keys().isdisjoint([*APPLY_IN_PLACE, "contains"]):
            raise place.error(f"{keyword} is not supported here")
        if keyword == "unevaluatedProperties":
            return EVERYTHING if "additionalProperties" in schema.value else self.other_properties(place, schema)
        items = schema.value.get("items", [])
        if not isinstance(items, list) or (items and "additionalItems" in schema.value):
            return EVERYTHING
        prefix = items or self.each(self.sibling(schema, "prefixItems", []), list)
        return _only("array", or_(self.items_from(len(prefix), place), UNKNOWN))

    # Numbers and strings

    def bound(self, place: Place, schema: Place) -> Formulas:
        keyword = place.pointer.rpartition("/")[2]
        exclusive = keyword.startswith("exclusive")
        if exclusive and isinstance(place.value, bool):  # draft 4's form is a flag on the other keyword
            return EVERYTHING
        exclusive = exclusive or schema.value.get("exclusive" + keyword.capitalize()) is True
        lower = keyword.endswith("inimum")
        above = Above(_number(place), exclusive == lower)
        return _only("number", above if lower else not_(above))

    def multiple_of(self, place: Place, _: Place) -> Formulas:
        if _number(place) <= 0:
            raise place.error("multipleOf must be above 0")
        return _only("number", MultipleOf(to_decimal(place.value)))

    def format(self, place: Place, schema: Place) -> Formulas:
        """Zod writes the format "time" beside a pattern that has no zone. Such a format is only an annotation."""
        if _expect(place, str, "format must be a string") not in FORMATS:
            return EVERYTHING
        if "pattern" in schema.value:
            pattern = self.document.child(schema, "pattern")
            both = string_term(and_(Format(place.value), self.pattern(pattern.value, pattern)))
            if ANY_BYTES.inside[Encoding.JSON].search(both) == NO_MATCH:
                return EVERYTHING
        return _only("string", Format(place.value))

    def pattern(self, source: Any, place: Place) -> Formula:
        try:
            parse_ecma(_text(source, place), Approximation.UNDER)
            if not self.literally:
                intent.refuse_foreign_syntax(source, is_rust=False)
        except ConstraintError as error:
            raise place.error(f"pattern: {error}") from None
        return Pattern(source)

    def own_pattern(self, place: Place, _: Place) -> Formulas:
        return EVERYTHING | dict.fromkeys(["string", "number"], self.pattern(place.value, place))

    # Arrays

    def prefix_items(self, place: Place, _: Place) -> Formulas:
        return _only("array", _members({index: self.later(item) for index, item in self.each(place, list).items()}))

    def items(self, place: Place, schema: Place) -> Formulas:
        if isinstance(place.value, list):
            rest = self.items_from(len(place.value), self.sibling(schema, "additionalItems", True))
            return _all([self.prefix_items(place, schema), _only("array", rest)])
        prefix = self.each(self.sibling(schema, "prefixItems", []), list) if self.draft == 2020 else {}
        return _only("array", self.items_from(len(prefix), place))

    def items_from(self, start: int, place: Place) -> Formula:
        return every(self.later(place), skipped=tuple(range(start)))

    def contains(self, place: Place, schema: Place) -> Formulas:
        item = self.later(place)
        counted = at_least(_count(self.sibling(schema, "minContains", 1)), item)
        if "maxContains" in schema.value:
            counted = and_(counted, not_(at_least(_count(self.document.child(schema, "maxContains")) + 1, item)))
        return _only("array", counted if self.draft >= 2019 else and_(at_least(1, item), or_(counted, UNKNOWN)))

    def unique_items(self, place: Place, _: Place) -> Formulas:
        if not _expect(place, bool, "uniqueItems must be true or false"):
            return EVERYTHING
        self.unique_at.append(place)
        return _only("array", UNIQUE)

    # Objects

    def properties(self, place: Place, _: Place) -> Formulas:
        named = {_text(key, place): self.later(child) for key, child in self.each(place, dict).items()}
        return _only("object", and_(Declares("properties", tuple(named)), _members(named)))

    def pattern_properties(self, place: Place, _: Place) -> Formulas:
        patterns = self.each(place, dict)
        rules = [every(self.later(child), self.pattern(source, child)) for source, child in patterns.items()]
        return _only("object", and_(Declares("patternProperties", tuple(patterns)), *rules))

    def other_properties(self, place: Place, schema: Place) -> Formulas:
        named, patterns = (
            self.each(self.sibling(schema, key, {}), dict) for key in ("properties", "patternProperties")
        )
        unmatched = not_(or_(*map(Pattern, patterns)))
        others = self.later(place)
        rule = TRUE if others is TRUE else every(others, unmatched, tuple(named))
        return _only("object", rule if others is FALSE else and_(Declares("additionalProperties", ()), rule))

    def key_names(self, place: Place) -> list[str]:
        return [_text(key.value, key) for key in self.each(place, list).values()]

    def dependencies(self, place: Place, _: Place) -> Formulas:
        rules = []
        for key, child in self.each(place, dict).items():
            if isinstance(child.value, list):
                needed = _has_all("dependencies", self.key_names(child))
            else:
                needed = self.now(child).get("object", FALSE)
            present = and_(_has_all("dependencies", [_text(key, place)]), needed)
            rules.append(or_(not_(has(key)), present))
        return _only("object", and_(*rules))


KEYWORDS: dict[str, Callable[[SchemaReader, Place, Place], Formulas]] = {
    "type": SchemaReader.type,
    "enum": SchemaReader.enum,
    "const": lambda _, place, __: _constant(place.value, place),
    "allOf": lambda reader, place, _: _all([reader.now(part) for part in reader.each(place, list).values()]),
    "anyOf": lambda reader, place, _: _any([reader.now(part) for part in reader.each(place, list).values()]),
    "oneOf": SchemaReader.one_of,
    "not": lambda reader, place, _: _not(reader.now(place)),
    "if": SchemaReader.conditional,
    "$ref": SchemaReader.reference,
    **dict.fromkeys(REFUSED, SchemaReader.unevaluated),
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], SchemaReader.bound),
    "multipleOf": SchemaReader.multiple_of,
    "minLength": lambda _, place, __: _only("string", MinLength(_count(place))),
    "maxLength": lambda _, place, __: _only("string", not_(MinLength(_count(place) + 1))),
    "pattern": lambda reader, place, _: _only("string", reader.pattern(place.value, place)),
    OWN_PATTERN: SchemaReader.own_pattern,
    NUMERAL: lambda reader, place, _: _only("string", Numeral(reader.later(place))),
    "format": SchemaReader.format,
    "prefixItems": SchemaReader.prefix_items,
    "items": SchemaReader.items,
    "contains": SchemaReader.contains,
    "uniqueItems": SchemaReader.unique_items,
    "minItems": lambda _, place, __: _only("array", at_least(_count(place))),
    "maxItems": lambda _, place, __: _only("array", not_(at_least(_count(place) + 1))),
    "properties": SchemaReader.properties,
    "patternProperties": SchemaReader.pattern_properties,
    "additionalProperties": SchemaReader.other_properties,
    "propertyNames": lambda reader, place, _: _only("object", every(FALSE, not_(reader.later(place)))),
    "required": lambda reader, place, _: _only("object", _has_all("required", reader.key_names(place))),
    "minProperties": lambda _, place, __: _only("object", at_least(_count(place))),
    "maxProperties": lambda _, place, __: _only("object", not_(at_least(_count(place) + 1))),
    **dict.fromkeys(["dependencies", "dependentRequired", "dependentSchemas"], SchemaReader.dependencies),
}


def _only(kind: str, formula: Formula) -> Formulas:
    """A keyword about one type says nothing of the others."""
    return EVERYTHING | {kind: formula}


def _all(parts: list[Formulas]) -> Formulas:
    if len(parts) == 1:
        return parts[0]
    kinds = set(TYPES).intersection(*parts)
    return {kind: and_(*[part[kind] for part in parts]) for kind in kinds}


def _any(parts: list[Formulas]) -> Formulas:
    return {kind: or_(*[part[kind] for part in parts if kind in part]) for kind in set().union(*parts)}


def _not(formulas: Formulas) -> Formulas:
    return {kind: not_(formulas.get(kind, FALSE)) for kind in TYPES}


def _exactly_one(branches: list[Formula], kind: str) -> Formula:
    branches = [branch for branch in branches if branch is not FALSE]
    lists = [branch.texts for branch in branches if isinstance(branch, Constants)]
    are_disjoint_lists = len(lists) == len(branches) and len(frozenset().union(*lists)) == sum(map(len, lists))
    if are_disjoint_lists or len(branches) == 1:
        return or_(*branches)
    if branches.count(TRUE) > 1:  # as where the branches speak only of other types
        return FALSE
    return ExactlyOne(*branches) if kind == "object" else exactly_one(branches, [None] * len(branches))


def _members(schemas: Mapping[Any, Formula]) -> Formula:
    return and_(*[Member(key, schema, True) for key, schema in schemas.items()])


def _has_all(keyword: str, keys: list[str]) -> Formula:
    return and_(Declares(keyword, tuple(keys)), *map(has, keys))


def _one(text: str) -> Formula:
    return Constants(frozenset([text]))


def _constant(value: Any, place: Place) -> Formulas:
    if value is None:
        return {"null": TRUE}
    if isinstance(value, bool):
        return {"boolean": _one(str(value).lower())}
    if isinstance(value, str):
        return {"string": _one(_text(value, place))}
    if not isinstance(value, list | dict):
        return {"number": _one(canonical(_number(place._replace(value=value))))}
    members: dict[Key, Formula] = {}
    for key, member in enumerate(value) if isinstance(value, list) else value.items():
        members[key] = subschema = Subschema(object())
        subschema.formulas = _constant(member, place)
    exactly_these = and_(_members(members), every(FALSE, skipped=tuple(members)))
    if isinstance(value, list):
        return {"array": and_(exactly_these, at_least(len(value)))}
    return {"object": and_(_has_all("properties", [_text(key, place) for key in value]), exactly_these)}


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
