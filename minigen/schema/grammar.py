"""The JSON text of a schema, as a term over bytes.

Values and members are lazy terms, spelled out only when an answer reaches them. A member's term carries the
formula that the remaining members must satisfy, so counts, dependencies and alternatives need no grammar of their
own. Expanding one costs time in the number of keys that may come next.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from minigen.automata import charset
from minigen.automata.cache import memo
from minigen.automata.distinct import distinct
from minigen.automata.pattern import parse_python
from minigen.automata.spelling import QUOTE, Style, json_bytes, spelled
from minigen.automata.terms import (
    ANYTHING,
    EMPTY,
    EPSILON,
    And,
    Lazy,
    Term,
    all_of,
    any_of,
    as_length,
    cat,
    chars,
    exactly,
    literals,
    negate,
    parts_of,
    repeat,
)
from minigen.schema.layout import Layout, key_classes, layouts, required_keys, tests_in
from minigen.schema.logic import UNIQUE, at_least, facts, outcomes, rewrite, view, without_doubts
from minigen.schema.numbers import all_spellings, canonical, number_term
from minigen.schema.strings import string_term

MAX_UNIQUE_DEPTH = 16  # unique arrays nested deeper than this hold one item at most

FLEXIBLE_SPACE = spelled(parse_python(r"| |\n( {0,32}|\t{0,8})"), Style.UTF8)
ANY_SPACE = repeat(chars(charset.of(" \n\t")))
COMMA, COLON, OPEN_ARRAY, CLOSE_ARRAY, OPEN_OBJECT, CLOSE_OBJECT = (exactly(bytes([byte])) for byte in b",:[]{}")
NO_TESTS: frozenset[Term] = frozenset()


class Options(NamedTuple):
    space: Term  # what may stand between two JSON tokens
    extra_keys: bool
    unique_depth: int = 0  # how many unique arrays are around this value


class Value(Lazy):
    min_length = 1

    def __init__(self, schema: Term, options: Options) -> None:
        self.schema, self.options = schema, options

    def expand(self) -> Term:
        schema, options = self.schema, self.options
        null = all_of(without_doubts(view(schema, "null")), literals("null"))
        boolean = all_of(without_doubts(view(schema, "boolean")), literals("true", "false"))
        number = number_term(view(schema, "number"), options.unique_depth > 0)
        text = string_term(view(schema, "string"))
        return any_of(
            spelled(number, Style.UTF8),
            cat(QUOTE, spelled(text, Style.JSON_ANY_ESCAPE if as_length(text) else Style.JSON)),
            *_arrays(without_doubts(view(schema, "array")), options),
            *_objects(view(schema, "object"), options),
            null,
            boolean,
        )


class Members(Lazy):
    """One or more members that satisfy `rules`, and the closing bracket. `taken` spells what may not repeat."""

    min_length = 2
    closer: Term

    def __init__(self, rules: Term, position: int, taken: Term, options: Options, layout: Any) -> None:
        self.rules, self.position, self.taken, self.options, self.layout = rules, position, taken, options, layout

    def choices(self) -> Iterator[tuple[Term, bool]]:
        """Each way to write the next member and all after it, with whether it meets a need."""
        raise NotImplementedError

    def expand(self) -> Term:
        return any_of(*[term for term, _ in self.choices()])

    def attempts(self) -> Iterable[Term]:
        if self.rules.nullable:
            return super().attempts()
        return (term for term, helps in self.choices() if helps)

    def or_close(self, separator: Term) -> Term:
        space = self.options.space
        more = cat(separator, space, self) if separator is COMMA else self
        return cat(space, any_of(self.closer if self.rules.nullable else EMPTY, more))

    def then(self, rules: Term, position: int, taken: Term) -> Term:
        """What follows a member."""
        return type(self)(rules, position, taken, self.options, self.layout).or_close(COMMA)

    def meets_a_need(self, rules: Term) -> bool:
        return any(holds and (fact, holds) not in facts(rules) for fact, holds in facts(self.rules))


class Items(Members):
    """`layout` is whether items must be unique."""

    closer = CLOSE_ARRAY

    def attempts(self) -> Iterable[Term]:
        return (any_of(*super().attempts()),)  # an item has few cases, so take the best rather than the first

    def choices(self) -> Iterator[tuple[Term, bool]]:
        in_prefix = any(self.position in test.named for test in tests_in(self.rules))
        position = self.position + in_prefix  # past the prefix all items are alike, and share their states
        for schema, rules in outcomes(self.rules, self.position, NO_TESTS):
            if self.layout:
                value = Value(schema, self.options._replace(unique_depth=self.options.unique_depth + 1))
                term = distinct(value, self.taken, b"", AfterItem(self, rules, position))
            else:
                term = cat(Value(schema, self.options), self.then(rules, position, EMPTY))
            yield term, in_prefix or self.meets_a_need(rules)


class Properties(Members):
    closer = CLOSE_OBJECT
    layout: Layout

    def choices(self) -> Iterator[tuple[Term, bool]]:
        layout, rules = self.layout, self.rules
        required = required_keys(parts_of(rules, And))
        positions = range(self.position, layout.declared if rules.nullable else len(layout.keys))
        due = next((position for position in positions if layout.keys[position] in required), None)
        for fits, keys in key_classes(layout) if due is None else ():
            if cases := outcomes(rules, None, fits):
                free = AfterKey(Properties(rules, len(layout.keys), self.taken, self.options, layout), fits)
                taken = any_of(self.taken, _keys(layout.keys))
                term = cat(QUOTE, distinct(spelled(string_term(keys), Style.JSON), taken, b"", free))
                yield term, any(self.meets_a_need(rest) for _, rest in cases)
        # Last key first: it skips the most, and so leads to the shortest ending.
        for position in reversed(positions if due is None else range(self.position, due + 1)):
            key = layout.keys[position]
            if layout.outcomes_for(rules, key):
                yield cat(_key(key), AfterKey(Properties(rules, position, EMPTY, self.options, layout), None)), True


class AfterKey(Lazy):
    """The colon, the value and all after it. A free key has the tests that it `fits`, and a named key None."""

    def __init__(self, member: Properties, fits: frozenset[Term] | None) -> None:
        self.member, self.fits = member, fits

    def expand(self) -> Term:
        return self.after(None)

    def after(self, text: bytes | None) -> Term:
        member, space = self.member, self.member.options.space
        taken = member.taken if text is None else any_of(member.taken, exactly(text))
        if self.fits is None:
            key = member.layout.keys[member.position]
            cases, position = member.layout.outcomes_for(member.rules, key), member.position + 1
        else:
            cases, position = outcomes(member.rules, None, self.fits), member.position
        values = [cat(Value(schema, member.options), member.then(rules, position, taken)) for schema, rules in cases]
        return cat(space, COLON, space, any_of(*values))

    def values_in(self, rest: bytes) -> Term:
        pairs = json.JSONDecoder(object_pairs_hook=list).raw_decode('{""' + rest.decode())[0]
        return exactly(*(json_bytes(key) for key, _ in pairs[1:]))


class AfterItem(NamedTuple):
    item: Items
    rules: Term
    position: int

    def after(self, text: bytes | None) -> Term:
        return self.item.then(
            self.rules, self.position, any_of(self.item.taken, EMPTY if text is None else Equal(text))
        )

    def values_in(self, rest: bytes) -> Term:
        return any_of(*map(_equal, json.JSONDecoder().raw_decode("[0" + rest.decode())[0][1:]))


class Equal(Lazy):
    """Every text that can be generated for the same value as `text`, whatever its spacing, escapes or key order."""

    def __init__(self, text: bytes) -> None:
        self.text = text

    def expand(self) -> Term:
        value = json.loads(self.text)
        if isinstance(value, str):
            return cat(QUOTE, spelled(literals(value), Style.JSON_ANY_ESCAPE))
        if isinstance(value, list):
            items = [
                cat(COMMA if index else EPSILON, ANY_SPACE, _equal(item), ANY_SPACE) for index, item in enumerate(value)
            ]
            return cat(OPEN_ARRAY, *items or [ANY_SPACE], CLOSE_ARRAY)
        if isinstance(value, dict):
            pairs = [cat(_key(key), ANY_SPACE, COLON, ANY_SPACE, _equal(item)) for key, item in value.items()]
            return cat(OPEN_OBJECT, ANY_SPACE, InAnyOrder(*pairs) if pairs else CLOSE_OBJECT)
        return exactly(self.text) if value is None or isinstance(value, bool) else all_spellings(canonical(value))


class InAnyOrder(Lazy):
    def __init__(self, *pairs: Term) -> None:
        self.pairs = pairs

    def expand(self) -> Term:
        options = []
        for pair in self.pairs:
            others = [other for other in self.pairs if other is not pair]
            options.append(cat(pair, ANY_SPACE, cat(COMMA, ANY_SPACE, InAnyOrder(*others)) if others else CLOSE_OBJECT))
        return any_of(*options)


def _equal(value: Any) -> Term:
    return Equal(json.dumps(value).encode())


def _arrays(formula: Term, options: Options) -> Iterator[Term]:
    """Arrays that need no uniqueness, and those that do. A duplicate is never demanded, so "not unique" is false."""
    for unique in (False, True) if (UNIQUE, True) in facts(formula) else (False,):
        verdicts = {(UNIQUE, True): ANYTHING if unique else EMPTY, (UNIQUE, False): EMPTY}
        rules = rewrite(formula, lambda *signed_fact: verdicts.get(signed_fact))  # noqa: B023
        if unique and options.unique_depth == MAX_UNIQUE_DEPTH:
            rules, unique = all_of(rules, negate(at_least(2))), False
        if rules is not EMPTY:
            yield cat(OPEN_ARRAY, Items(rules, 0, EMPTY, options, unique).or_close(EPSILON))


def _objects(formula: Term, options: Options) -> Iterator[Term]:
    for layout, rules in layouts(formula, options.extra_keys):
        yield cat(OPEN_OBJECT, Properties(rules, 0, EMPTY, options, layout).or_close(EPSILON))


@memo
def _key(key: str) -> Term:
    return exactly(b'"' + json_bytes(key))


@memo
def _keys(keys: tuple[str, ...]) -> Term:
    return exactly(*map(json_bytes, keys))
