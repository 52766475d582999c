"""The JSON text of a schema, as a term over bytes.

Values and members are lazy terms, written out only when an answer reaches them. A member's term carries the
formula that the remaining members must satisfy, so counts, dependencies and alternatives need no grammar of their
own. Expanding one costs time in the number of keys that may come next.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from minigen.automata.boolean import Complement, as_length
from minigen.automata.counts import leaves
from minigen.automata.encoding import QUOTE, Encoding, encoded
from minigen.automata.lazy import Lazy, WithSubsets
from minigen.automata.pattern import parse_python
from minigen.core.interned import Interned
from minigen.core.memo import memo
from minigen.core.terms import EMPTY, EPSILON, Chars, Term, any_of, cat, derive_all, exactly, literals, repeat
from minigen.schema import intent, unique
from minigen.schema.formulas import FALSE, TRUE, Formula, and_, conjuncts, facts, fold, without_unknowns
from minigen.schema.layout import (
    KeyFits,
    Keys,
    Layout,
    NextKey,
    array_layout,
    first_of,
    helps,
    min_members,
    object_layouts,
    wants_only_more,
)
from minigen.schema.logic import TYPES, Case, Key, Subschema, view
from minigen.schema.numbers import number_term
from minigen.schema.strings import string_term

MAX_NESTING = 400  # Python's own `json` recurses for each level
MAX_DEAD_ENDS = 1000
SHALLOW_TRIES = (2, 8)
SHALLOW_FROM_DEPTH = 3

FLEXIBLE_SPACE = parse_python(r"| |\n( {0,32}|\t{0,8})")
COMMA, COLON, CLOSE_ARRAY, CLOSE_OBJECT, NEXT_KEY = map(literals, [",", ":", "]", "}", ',"'])
NO_TESTS: KeyFits = frozenset()


class Options(NamedTuple):
    space: Term  # what may stand between two JSON tokens
    extra_keys: bool
    max_depth: int = MAX_NESTING
    depth: int = 0  # how many arrays and objects are around a value
    unique_depth: int = 0  # and how many of them are unique arrays
    any_order: bool = False  # whether required keys, too, may come in any order


@memo
def _marks(text: str, space: Term) -> Term:
    """Punctuation, with `space` for each blank. As one lexeme it is walked once, for all members of all schemas."""
    if space is EPSILON:
        return literals(text.replace(" ", ""))
    return encoded(cat(*[space if mark == " " else literals(mark) for mark in text]), Encoding.UTF8)


@memo
def value_term(schema: Formula, options: Options) -> Term:
    formulas = {kind: view(schema, kind) for kind in TYPES}
    meant = fold(schema, _intent_of, intent.of_all, intent.of_some).kinds
    if any(formulas[kind] is not FALSE for kind in meant):
        formulas = {kind: formulas[kind] if kind in meant else FALSE for kind in TYPES}
    null, boolean, number, string, array, object_ = formulas.values()
    scalars = _scalars(null, boolean, number, string, options.unique_depth > 0)
    if (array is FALSE and object_ is FALSE) or options.depth == options.max_depth:
        return scalars
    return Value(schema, scalars, array, object_, options)


def _intent_of(fact: Formula, holds: bool) -> intent.Intent:
    return fact.intent if isinstance(fact, Subschema) and holds else intent.NO_INTENT


@memo
def _scalars(null: Formula, boolean: Formula, number: Formula, string: Formula, is_distinct: bool) -> Term:
    text = string_term(string)
    booleans = [word for word in ("true", "false") if derive_all(string_term(boolean), word.encode()).nullable]
    return any_of(
        encoded(number_term(number, is_distinct), Encoding.UTF8),
        cat(QUOTE, encoded(text, _encoding_of(text))),
        literals(*booleans, *(["null"] if without_unknowns(null) is TRUE else [])),
    )


def _encoding_of(text: Term) -> Encoding:
    r"""A model may well write ü as \u00fc. But one that a pattern overrules would seize on \u006c for a plain l."""
    if as_length(text):
        return Encoding.JSON_ANY_ESCAPE
    for leaf in leaves(text):
        if isinstance(leaf, Complement) or (isinstance(leaf, Chars) and leaf.symbols[-1] > 128):
            return Encoding.JSON_WIDE_ESCAPE
    return Encoding.JSON


class Value(Lazy):
    """A value that may be an array or an object."""

    min_length = 1

    def __init__(self, schema: Formula, scalars: Term, array: Formula, object_: Formula, options: Options) -> None:
        self.schema, self.scalars, self.array, self.object, self.options = schema, scalars, array, object_, options

    def __str__(self) -> str:
        if self.array is FALSE:
            return "<object>"
        return "<array>" if self.object is FALSE else "<value>"

    def expand(self) -> Term:
        inside = self.options._replace(depth=self.options.depth + 1)
        containers: list[Members] = []
        for rules, is_unique in unique.array_kinds(without_unknowns(self.array), inside.unique_depth):
            if rules is not FALSE:
                options = inside._replace(unique_depth=inside.unique_depth + is_unique)
                containers.append((UniqueItems if is_unique else Items).first(array_layout(rules), options))
        for layout in object_layouts(self.object, inside.extra_keys, inside.any_order):
            containers.append(Properties.first(layout, inside))
        return any_of(self.scalars, *[cat(literals(each.brackets[0]), each.or_close(" ")) for each in containers])

    def subsets(self) -> Iterator[Term]:
        options = self.options
        may_recur = any(isinstance(fact, Subschema) and fact.has_ref for fact, _ in facts(self.schema))
        # A search would follow a recursive schema down to the last level, so it first looks for a shallow value.
        for levels in SHALLOW_TRIES if may_recur and options.depth >= SHALLOW_FROM_DEPTH else ():
            if options.max_depth - levels > options.depth:
                yield value_term(self.schema, options._replace(depth=options.max_depth - levels))
        yield from super().subsets()


class Members(Lazy):
    """One or more members with the keys that are `left`, and the closing bracket.

    They must satisfy `rules`, and the rules that still wait in the layout. `seen` encodes what may not repeat.
    """

    min_length = 2
    brackets: str
    opener = ""  # what each member starts with, which is left to the punctuation before it

    def __init__(self, layout: Layout, left: Keys, rules: Formula, seen: Term, options: Options) -> None:
        self.layout, self.left, self.rules, self.seen, self.options = layout, left, rules, seen, options
        self.may_end = layout.may_end(left, rules)
        self.min_parts = 2 ** min((left & ~layout.ordered).bit_count(), 16)  # one for each set of keys
        if not self.may_end:
            self.max_dead_ends = MAX_DEAD_ENDS

    @classmethod
    def first(cls, layout: Layout, options: Options) -> "Members":
        return cls(layout, layout.everything, layout.first_rules, EMPTY, options)

    def subsets(self) -> Iterable[Term]:
        return super().subsets() if self.may_end else self.helpful()

    def helpful(self) -> Iterator[Term]:
        """Each way to go on whose next member brings the end nearer."""
        raise NotImplementedError

    def or_close(self, separator: str = " , ") -> Term:
        more = cat(_marks(separator + self.opener, self.options.space), self)
        return any_of(_marks(" " + self.brackets[1], self.options.space), more) if self.may_end else more


def _easiest_first(cases: list[Case]) -> list[Case]:
    return sorted(cases, key=lambda case: sum(not rule.at_end for rule in conjuncts(case.rest)))


class Items(Members):
    brackets = "[]"

    def __str__(self) -> str:
        return "<items>]"

    def expand(self) -> Term:
        return any_of(*map(self.starting_with, self.cases()))

    def helpful(self) -> Iterator[Term]:
        if required := self.required_values():
            yield self.all_required(required)
        cases = [case for case in self.cases() if self.is_in_prefix() or helps(case, self.rules)]
        yield from map(self.starting_with, _easiest_first(cases))

    def is_in_prefix(self) -> bool:
        return self.left != self.layout.others

    def index(self) -> NextKey:
        """Past the prefix all items are alike, as free keys are, and share their states."""
        return first_of(self.left) if self.is_in_prefix() else NO_TESTS

    def cases(self) -> list[Case]:
        return self.layout.cases(self.index(), self.left, self.rules)

    def starting_with(self, case: Case) -> Term:
        return cat(value_term(case.value, self.options), self.then(case.rest, EMPTY))

    def then(self, rules: Formula, seen: Term) -> Term:
        """What follows an item."""
        left = self.layout.without(self.index(), self.left)
        return type(self)(self.layout, left, rules, seen, self.options).or_close()

    def required_values(self) -> unique.RequiredValues | None:
        if self.is_in_prefix() or len(self.cases()) != 1 or not wants_only_more(self.rules):
            return None
        value = value_term(self.cases()[0].value, self.options)
        return unique.RequiredValues(min_members(self.rules), value, self.seen, COMMA, CLOSE_ARRAY)

    def all_required(self, required: unique.RequiredValues) -> Term:
        all_but_one = repeat(cat(required.value, required.between), required.count - 1, required.count - 1)
        return cat(all_but_one, required.value, required.end)


class UniqueItems(Items):
    def starting_with(self, case: Case) -> Term:
        return unique.distinct(value_term(case.value, self.options), self.seen, AfterItem(self, case.rest))

    def all_required(self, required: unique.RequiredValues) -> Term:
        return self.starting_with(self.cases()[0])

    def helpful(self) -> Iterator[Term]:
        unique.check_distinct_count(min_members(self.rules))
        yield from super().helpful()


class AfterItem(metaclass=Interned):
    """The continuation of a unique item."""

    is_key = allows_any_key = False

    def __init__(self, items: Items, rules: Formula) -> None:
        self.items, self.rules, self.seen = items, rules, items.seen

    def given(self, seen: Term) -> Term:
        return self.items.then(self.rules, seen)

    def required_values(self) -> unique.RequiredValues | None:
        return self.items.required_values()


class Properties(Members):
    brackets, opener = "{}", '"'

    def __str__(self) -> str:
        offered = self.layout.offered(self.left, self.rules)
        names = (str(self.layout.keys[key]) for key in offered if isinstance(key, int))
        return f"<{', '.join(itertools.islice(names, 3)) or 'keys'}>}}"

    def expand(self) -> Term:
        keys = self.layout.offered(self.left, self.rules)
        return any_of(*[self.starting_with(key) for key in keys if self.layout.cases(key, self.left, self.rules)])

    def starting_with(self, key: NextKey) -> Term:
        after = AfterKey(self, key)
        if isinstance(key, int):
            return cat(_key(self.layout.keys[key]), after)
        return unique.distinct(*after.free_key(), after)

    def helpful(self, skipped: Keys = 0) -> Iterator[Term]:
        """Once a key has been tried, every object that has it has been. So the later attempts skip that key."""
        layout, left, rules = self.layout, self.left, self.rules
        free_keys_needed = min_members(rules) - (left & ~skipped & ~layout.others).bit_count()
        unique.check_distinct_count(free_keys_needed)
        if free_keys_needed > 0 and not any(layout.cases(key, left, rules) for key in layout.key_classes):
            return
        for key in layout.helpful(left, rules):
            if not isinstance(key, int):
                yield self.starting_with(key)
            elif not skipped >> key & 1:
                yield from (cat(_key(layout.keys[key]), rest) for rest in AfterKey(self, key).subsets(skipped))
                skipped |= 1 << key


class AfterKey(Lazy):
    """The colon, the value and all that follows, where `key` is the first of these properties."""

    min_length = 3
    max_dead_ends = MAX_DEAD_ENDS
    is_key = True

    def __init__(self, properties: Properties, key: NextKey) -> None:
        self.properties, self.key = properties, key
        self.layout, self.seen, self.options = properties.layout, properties.seen, properties.options
        self.allows_any_key = self.layout.free_keys is TRUE and not self.layout.key_tests

    def __str__(self) -> str:
        return ":<value>…}"

    def cases(self) -> list[Case]:
        return self.layout.cases(self.key, self.properties.left, self.properties.rules)

    def left(self) -> Keys:
        return self.layout.without(self.key, self.properties.left)

    def expand(self) -> Term:
        options = []
        for value, rules in self.cases():
            rest = Properties(self.layout, self.left(), rules, self.seen, self.options)
            options.append(cat(value_term(value, self.options), rest.or_close()))
        return cat(_marks(" : ", self.options.space), any_of(*options))

    def subsets(self, skipped: Keys = 0) -> Iterator[Term]:
        """Every key that is offered needs a completion. These leave out all that is optional, so most share theirs."""
        left, seen = self.left() & self.layout.useful, self.seen if self.layout.wants_members else EMPTY
        for value, rules in _easiest_first(self.cases()):
            rest = Missing(Properties(self.layout, left, rules, seen, self.options), skipped)
            yield cat(COLON, value_term(value, self.options), rest)

    def free_key(self) -> tuple[Term, Term]:
        """What the key before this may be, and what it may not."""
        assert not isinstance(self.key, int)
        keys = string_term(self.layout.key_classes[self.key])
        return encoded(keys, Encoding.JSON), unique.either(_named_keys(self.layout), self.seen)

    def given(self, seen: Term) -> Term:
        if seen is self.seen:
            return self
        before = self.properties
        return AfterKey(Properties(self.layout, before.left, before.rules, seen, self.options), self.key)

    def required_values(self) -> unique.RequiredValues | None:
        rules = self.properties.rules
        if self.left() & self.layout.required or len(self.cases()) != 1 or not wants_only_more(rules):
            return None
        value = cat(COLON, value_term(self.cases()[0].value, self.options))
        return unique.RequiredValues(
            min_members(rules), *self.free_key(), cat(value, NEXT_KEY), cat(value, CLOSE_OBJECT)
        )


@dataclass(eq=False)
class Missing(WithSubsets):
    """Those of the properties that an object cannot end without, each after its comma. Only completions use this.

    Where it can, it cuts the keys in two and completes each part alone. So the completions after two different keys
    share all but a few parts, and a mask that offers n keys costs n log n. The part with the free keys has the brace.
    """

    max_dead_ends = MAX_DEAD_ENDS

    properties: Properties
    skipped: Keys

    def subsets(self) -> Iterable[Term]:
        layout, left = self.properties.layout, self.properties.left
        if self.properties.may_end:
            return [CLOSE_OBJECT if left & layout.others else EPSILON]
        for later in layout.partitions:
            if left & later and left & ~later:
                return [cat(self._among(~later), self._among(later))]
        return (cat(NEXT_KEY, members) for members in self.properties.helpful(self.skipped))

    def _among(self, keys: Keys) -> Term:
        whole = self.properties
        rules = and_(*[rule for rule in conjuncts(whole.rules) if whole.layout.keys_of(rule) & keys])
        return Missing(
            Properties(whole.layout, whole.left & keys, rules, whole.seen, whole.options), self.skipped & keys
        )


@memo
def _key(key: Key) -> Term:
    return exactly(unique.key_bytes(str(key)))


@memo
def _named_keys(layout: Layout) -> Term:
    return exactly(*[unique.key_bytes(str(key)) for key in layout.keys])
