"""Values that must not repeat: the keys of an object, and items under `uniqueItems`.

No regular expression can say that, so `Distinct` carries what has been written. While a value is being written it
follows `seen`, the encodings of the earlier values, and it dies if it ends on one of them. After `["ab", "a`, the
value is "the rest of any string" and `seen` is `b"`.

Every value makes new states, so none of them is walked. A mask is that of any value, which is known, less the few
tokens that run along a seen one. A token's cost grows with the length of its value, and not with the number of values.
"""

import heapq
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from minigen.automata.completions import FILLER_ORDER, FILLER_RANK, NO_MATCH, Completer, Failure, Found, Search
from minigen.automata.encoding import QUOTE, Encoding, canonical_bytes, encoded
from minigen.automata.lazy import Lazy
from minigen.automata.limits import PastLimit
from minigen.automata.texts import Text, join, text_of
from minigen.core import charset
from minigen.core.charset import Charset
from minigen.core.dfa import byte_classes
from minigen.core.memo import memo
from minigen.core.terms import (
    EMPTY,
    EPSILON,
    Chars,
    Term,
    any_of,
    cat,
    chars,
    derive,
    derive_all,
    exactly,
    first_sets,
    literals,
    repeat,
)
from minigen.masks.trie import Trie, first_bytes
from minigen.masks.walks import Stateful, Walker
from minigen.schema.formulas import FALSE, TRUE, Fact, Formula, and_, facts, not_, rewrite, signed
from minigen.schema.logic import at_least
from minigen.schema.numbers import canonical
from minigen.schema.ranges import all_encodings

MAX_DISTINCT_VALUES = 256  # that a schema requires; each of them is weighed against all the others
MAX_UNIQUE_DEPTH = 16  # unique arrays nested deeper than this hold one item at most
MAX_SEARCH_STEPS = 12_000
SHORTEST_FIRST = 32  # steps of a search, which then goes depth first, or it would visit each of 1, 2, 3 and so on
MARGIN = 4  # unused values beyond those that are needed, for the few that one token may write

SPACES = repeat(chars(charset.of(" \n\t")))
COMMA = cat(SPACES, exactly(b","), SPACES)
PLAIN_BYTES = frozenset(range(33, 127))
AFTER_VALUE = frozenset(b",:] \n\t")


class Unique(Fact):
    """No two items are equal."""


UNIQUE = Unique()


def array_kinds(formula: Formula, unique_depth: int) -> Iterator[tuple[Formula, bool]]:
    """The rules for arrays whose items may repeat, and for unique ones. No duplicate is ever required."""
    yield rewrite(formula, lambda fact, _: FALSE if fact is UNIQUE else None), False
    if (UNIQUE, True) in facts(formula):
        rules = rewrite(formula, lambda fact, holds: signed(TRUE, holds) if fact is UNIQUE else None)
        yield (rules, True) if unique_depth < MAX_UNIQUE_DEPTH else (and_(rules, not_(at_least(2))), False)


def check_distinct_count(count: int) -> None:
    if count > MAX_DISTINCT_VALUES:
        raise PastLimit(f"{MAX_DISTINCT_VALUES} distinct keys or items that must be there")


class RequiredValues(NamedTuple):
    """All that a container still needs: so many matches of `value` outside `seen`, and its punctuation."""

    count: int  # type: ignore[assignment]
    value: Term
    seen: Term
    between: Term
    end: Term


class Continuation(Protocol):
    """What comes after a distinct value, up to the end of its array or object."""

    is_key: bool
    allows_any_key: bool  # any key will do, so no later one can depend on this one being unused
    seen: Term  # the encodings of the values before this one

    def given(self, seen: Term) -> Term:
        """The rest, with these values seen."""

    def required_values(self) -> RequiredValues | None: ...


class Distinct(Stateful):
    """The rest of a `value` that is not `seen`, and then its continuation. So far the value reads `text`."""

    def __init__(self, value: Term, seen: Term, text: bytes, continuation: Continuation) -> None:
        self.value, self.seen, self.text, self.continuation = value, seen, text, continuation
        self.min_length = value.min_length + 1

    def step(self, symbol: int) -> Term:
        value, seen, byte = derive(self.value, symbol), derive(self.seen, symbol), bytes([symbol])
        if value is EMPTY or (value is EPSILON and seen.nullable):
            longer = EMPTY
        elif value is EPSILON:
            longer = self._after(byte)
        else:
            longer = Distinct(value, seen, self.text + byte, self.continuation)
        may_end_here = self.value.nullable and symbol in b",] \n"
        return any_of(longer, derive(self._ended(), symbol)) if may_end_here else longer

    def first_sets(self) -> Iterable[Charset]:
        return first_sets(self.value) | first_sets(self.seen) | first_sets(self._ended())

    def __str__(self) -> str:
        return f"<new>{self.superset()}"

    def _ended(self) -> Term:
        """What follows if the value ends here, as a number may at any digit."""
        return self._after(b"") if self.value.nullable and not self.seen.nullable else EMPTY

    def _after(self, more: bytes) -> Term:
        """What follows if the value ends with these bytes."""
        return self.continuation.given(
            either(self.continuation.seen, _encodings(self.text + more, self.continuation.is_key))
        )

    def _rest(self) -> Term:
        """What follows, as if this value had not been seen."""
        return self.continuation.given(self.continuation.seen)

    def search(self, completer: Completer) -> Search:
        """Finish the container first, then pick a value that neither the earlier nor those later ones use."""
        required = None if self.text else self.continuation.required_values()
        if required and (filled := self._fill(required, completer)):
            return filled
        rest = yield self._rest()
        if isinstance(rest, Failure):
            return rest
        later = derive_all(_values_in(rest.text(), self.continuation.is_key), self.text)
        value = _match_except(self.value, either(self.seen, later), completer)
        if isinstance(value, Failure) and later is not EMPTY:
            value = _match_except(self.value, self.seen, completer)
            if isinstance(value, Text):
                rest = yield self._after(value.text())
        if isinstance(value, Failure):
            return value
        return rest if isinstance(rest, Failure) else join(value, rest)

    def _fill(self, required: RequiredValues, completer: Completer) -> Text | None:
        """Take all the required values from one list, which spares a search for each."""
        between, end = completer.of(required.between), completer.of(required.end)
        unused = _unused_values(required, self.continuation.is_key, completer)[: required.count]
        if not between or not end or len(unused) < required.count:
            return None
        return join(text_of(between.text().join(unused)), end)

    def superset(self) -> Term:
        return cat(self.value, self._rest())

    def context_dependent_tokens(self, walker: Walker, trie: Trie, for_budget: bool) -> frozenset[int]:
        """The superset forgets two things, and so there are two ways in which it can be wrong about a token.

        1. This value must differ from the earlier ones. That can matter only to a token that runs along one of those.
        2. The later values must differ from this one. If more values are unused than the container still needs, that
           can matter only to a token that itself goes on into the next value. If values are scarce, or a budget
           counts on the known completion, it matters to a token that runs along a value in that completion.

        Any other token leaves a value that is unlike all of those, so the superset's completion is still a true one.
        """
        is_key, completer = self.continuation.is_key, walker.completer
        if not for_budget and (self.continuation.allows_any_key or self._has_unused_values(completer)):
            into_the_next = [_reaching_another(node, is_key) for node in _leftovers(self.value, walker, trie)]
            return _tokens_along(self.value, self.seen, trie, False, completer).union(*into_the_next)
        later = derive_all(_values_needed(self.value, self._rest(), is_key, walker, trie), self.text)
        return _tokens_along(self.value, either(self.seen, later), trie, for_budget, completer)

    def _has_unused_values(self, completer: Completer) -> bool:
        required = self.continuation.required_values()
        return bool(
            required and len(_unused_values(required, self.continuation.is_key, completer)) > required.count + MARGIN
        )


def distinct(value: Term, seen: Term, continuation: Continuation) -> Term:
    return EMPTY if value is EMPTY else Distinct(value, seen, b"", continuation)


# The values that have been seen


class Seen(Term):
    """The `older` values and the `newest`, as a trie whose nodes are opened when they are first visited.

    Opening one starts from the last older node that is open, so its cost does not grow with the number of values.
    """

    def __init__(self, older: Term, newest: Term) -> None:
        self.older, self.newest = older, newest
        self.nullable = older.nullable or newest.nullable
        self._children: dict[int, Term] | None = None

    def step(self, symbol: int) -> Term:
        return self._opened().get(symbol, EMPTY)

    def first_sets(self) -> Iterable[Charset]:
        return [charset.span(byte, byte) for byte in self._opened()]

    def _opened(self) -> dict[int, Term]:
        if self._children is None:
            values: list[Term] = []
            node: Term = self
            while isinstance(node, Seen) and node._children is None:
                values.append(node.newest)
                node = node.older
            children = dict(node._opened()) if isinstance(node, Seen) else {}
            for value in reversed(values if isinstance(node, Seen) else [*values, node]):
                for byte in first_bytes(value):
                    children[byte] = either(children.get(byte, EMPTY), derive(value, byte))
            self._children = children
        return self._children


def either(older: Term, newest: Term) -> Term:
    if older is EMPTY or newest is EMPTY or older is newest:
        return older if newest is EMPTY else newest
    return Seen(older, newest)


def _encodings(text: bytes, is_key: bool) -> Term:
    """A key has one encoding, which lacks the opening quote."""
    return exactly(text) if is_key else Equal(text)


@memo
def _values_in(rest: bytes, are_keys: bool) -> Term:
    """The encodings of the distinct values in a text that starts just after one."""
    if b"," not in rest:
        return EMPTY
    if are_keys:
        pairs, _ = json.JSONDecoder(object_pairs_hook=list).raw_decode('{""' + rest.decode())
        return exactly(*[key_bytes(key) for key, _ in pairs[1:]])
    items, _ = json.JSONDecoder().raw_decode("[0" + rest.decode())
    values: Term = EMPTY
    for item in reversed(items[1:]):
        values = either(values, _equal(item))
    return values


def key_bytes(key: str) -> bytes:
    return canonical_bytes(key, Encoding.JSON) + b'"'


@dataclass(eq=False)
class Equal(Lazy):
    """Every text that can be generated for the same value as `text`, whatever its spacing, escapes or key order."""

    text: bytes

    def expand(self) -> Term:
        match value := json.loads(self.text):
            case str():
                return cat(QUOTE, encoded(literals(value), Encoding.JSON_ANY_ESCAPE))
            case list():
                items = [part for item in value for part in (COMMA, _equal(item))]
                return cat(exactly(b"["), SPACES, *items[1:], SPACES, exactly(b"]"))
            case dict():
                pairs = [_pair(key, item) for key, item in value.items()]
                return cat(exactly(b"{"), SPACES, InAnyOrder(*pairs) if pairs else EPSILON, SPACES, exactly(b"}"))
            case None | bool():
                return exactly(self.text)
        return all_encodings(canonical(value))


class InAnyOrder(Lazy):
    def __init__(self, *pairs: Term) -> None:
        self.pairs = pairs

    def expand(self) -> Term:
        options = []
        for pair in self.pairs:
            others = [other for other in self.pairs if other is not pair]
            options.append(cat(pair, COMMA, InAnyOrder(*others)) if others else pair)
        return any_of(*options)


def _pair(key: str, value: Any) -> Term:
    return cat(exactly(b'"' + key_bytes(key)), SPACES, exactly(b":"), SPACES, _equal(value))


def _equal(value: Any) -> Term:
    return Equal(json.dumps(value).encode())


# Finding values that are unused


def _match_except(value: Term, seen: Term, completer: Completer) -> Found:
    """A short match of `value` outside `seen`: leave the seen texts as cheaply as possible."""
    if isinstance(completion := completer.search(value), Failure):
        return completion
    queue = [(completion.size, b"", completion, value, seen)]
    visited: set[tuple[Term, Term]] = set()
    while queue:
        _, path, completion, value, seen = heapq.heappop(queue)
        if (value, seen) in visited:
            continue
        if seen is EMPTY or not derive_all(seen, completion.text()).nullable:
            return join(text_of(path), completion)
        visited.add((value, seen))
        if len(visited) > MAX_SEARCH_STEPS:
            return Failure(f"{MAX_SEARCH_STEPS} states for one distinct value")
        for symbols in byte_classes(first_sets(value) | first_sets(seen)):
            byte = completer.of(Chars(symbols))
            if byte and (rest := completer.of(after := derive(value, byte.data[0]))):
                rank = len(path) + 1 + rest.size if len(visited) < SHORTEST_FIRST else -len(path)
                heapq.heappush(queue, (rank, path + byte.data, rest, after, derive(seen, byte.data[0])))
    return NO_MATCH


@memo
def _unused_values(required: RequiredValues, are_keys: bool, completer: Completer) -> list[bytes]:
    """Some short values for a container that are not seen, and if there are enough, a few more than it needs."""
    wanted = required.count + MARGIN + 1
    count = 1 << wanted.bit_length()  # rounded up, so that one list serves many
    while True:
        known = _short_values(required.value, are_keys, count, completer)
        unused = list(
            itertools.islice((text for text in known if not derive_all(required.seen, text).nullable), wanted)
        )
        if len(unused) == wanted or len(known) < count:
            return unused
        count *= 2


@memo
def _short_values(value: Term, are_keys: bool, count: int, completer: Completer) -> list[bytes]:
    """Up to `count` matches of different values, the shortest first, in plain ASCII where there is a choice."""
    found: list[bytes] = []
    seen: Term = EMPTY
    queue = [(0, b"", value)]
    for _ in range(MAX_SEARCH_STEPS):
        if not queue or len(found) == count:
            break
        _, ranks, state = heapq.heappop(queue)
        text = ranks.translate(FILLER_ORDER)
        if state.nullable and not derive_all(seen, text).nullable:
            found.append(text)
            seen = either(seen, _encodings(text, are_keys))
        completion = completer.of(state)
        straight_on = next(completion.pieces())[:1] if completion else b""
        for byte in first_bytes(state) & completer.alphabet & PLAIN_BYTES.union(straight_on):
            if rest := completer.of(after := derive(state, byte)):
                heapq.heappush(queue, (len(text) + 1 + rest.size, ranks + FILLER_RANK[byte : byte + 1], after))
    return found


# Finding the context-dependent tokens


@memo
def _values_needed(value: Term, rest: Term, are_keys: bool, walker: Walker, trie: Trie) -> Term:
    """The values in the known completions of the container, wherever a token that runs past `value` may stop."""
    completion = walker.completer.of(rest)
    texts = {completion.text()} if completion else set()
    stack = [(node, rest, b"") for node in _leftovers(value, walker, trie)]
    while stack:
        node, state, text = stack.pop()
        for byte, child, target in node.steps(state):
            longer = text + bytes([byte])
            stack.append((child, target, longer))
            if b"," in longer and (completion := walker.completer.of(target)):
                texts.add(longer + completion.text())
    return any_of(*[_values_in(text, are_keys) for text in sorted(texts)])


def _leftovers(value: Term, walker: Walker, trie: Trie) -> list[Trie]:
    """The unread ends of the tokens that run past a value."""
    leftovers = walker.walk(value, trie, False).leftovers + ((trie,) if value.nullable else ())
    return [unread for tokens in leftovers if (unread := tokens.going_on_with(AFTER_VALUE))]


@memo
def _reaching_another(leftovers: Trie, are_keys: bool) -> frozenset[int]:
    """Of the tokens that run past a value, those that may start the next item, or end the next key."""
    ids, texts = leftovers.tokens.ids, leftovers.tokens.texts
    pattern = re.compile(rb',.*".*"' if are_keys else rb",\s*\S", re.DOTALL)
    places = ((index, depth) for start, stop, depth in leftovers.ranges for index in range(start, stop))
    return frozenset(ids[index] for index, depth in places if pattern.search(texts[index], depth))


@memo
def _tokens_along(value: Term, seen: Term, trie: Trie, for_budget: bool, completer: Completer) -> frozenset[int]:
    """Those that end a seen value, or leave only seen ones. `for_budget`, also those whose shortest end is seen.

    With "ab" seen and the text at `"a`, these are the tokens that start with `b"`. The token `b` is among them only if
    the value cannot go on, or `for_budget`.

    Each node's answer is remembered, so a new value costs only the nodes on its own path.
    """
    if value is EPSILON:
        return frozenset(trie.everything() if seen.nullable else ())
    found = _past_a_number(trie) if seen.nullable and value.nullable else []
    shortest = completer.of(value) if trie.ended else None
    is_shortest_seen = shortest and derive_all(seen, shortest.text()).nullable
    if is_shortest_seen and (for_budget or not _match_except(value, seen, completer)):
        found += trie.ended
    steps = [(derive(value, byte), after, child) for byte, child, after in trie.steps(seen)]
    return frozenset(found).union(
        *[_tokens_along(*step, for_budget, completer) for step in steps if step[0] is not EMPTY]
    )


def _past_a_number(trie: Trie) -> list[int]:
    """The tokens that go on with what may follow one."""
    found: list[int] = []
    for byte in trie.children.keys() & AFTER_VALUE:
        child = trie.children[byte]
        found += child.everything() if byte in b",]" else [*child.ended, *_past_a_number(child)]
    return found
