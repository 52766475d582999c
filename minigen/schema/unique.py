"""Values that must not repeat: the keys of an object, and items under `uniqueItems`.

No regular expression can say that, so `Distinct` carries what has been written. While a value is being written it
follows `taken`, the spellings of the earlier values, and it dies if it ends on one of them. Its masks are those of
any value, less the few tokens that run along a taken one.
"""

import functools
import heapq
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from minigen.automata.edges import first_bytes, partition
from minigen.automata.endings import DEAD, FILLER_ORDER, FILLER_RANK, Endings, Failure, Found, Search
from minigen.automata.lazy import Lazy
from minigen.automata.limits import PastLimit, Recent
from minigen.automata.ropes import Rope, join, rope_of
from minigen.automata.spelling import QUOTE, Style, spelled, usual_bytes
from minigen.automata.trie import Trie
from minigen.automata.walks import Guarded, Walker
from minigen.core import charset
from minigen.core.charset import Charset
from minigen.core.interned import Interned
from minigen.core.memo import allowance, memo, meter
from minigen.core.terms import (
    EMPTY,
    EPSILON,
    Chars,
    Term,
    any_of,
    cat,
    chars,
    derive,
    exactly,
    first_sets,
    follow,
    literals,
    repeat,
)
from minigen.schema.formulas import FALSE, TRUE, Fact, Formula, and_, facts, not_, rewrite
from minigen.schema.logic import at_least
from minigen.schema.numbers import all_spellings, canonical

MAX_DISTINCT_VALUES = 256  # that a schema demands; each of them is weighed against all the others
MAX_UNIQUE_DEPTH = 16  # unique arrays nested deeper than this hold one item at most
MAX_SEARCH_STEPS = 12_000
SPARE = 4  # values, for the few that one token may write
CHUNK_BYTES = 64

SPACES = repeat(chars(charset.of(" \n\t")))
COMMA = cat(SPACES, exactly(b","), SPACES)
PLAIN_BYTES = frozenset(range(33, 127))

_lists: Recent[list[bytes]] = Recent(4 << 20)
allowance.watch(_lists)


class Unique(Fact):
    """No two items are equal."""


UNIQUE = Unique()


def array_kinds(formula: Formula, unique_depth: int) -> Iterator[tuple[Formula, bool]]:
    """The rules for arrays whose items may repeat, and for unique ones. No duplicate is ever demanded."""
    yield rewrite(formula, lambda fact, _: FALSE if fact is UNIQUE else None), False
    if (UNIQUE, True) in facts(formula):
        rules = rewrite(formula, lambda fact, holds: (TRUE if holds else FALSE) if fact is UNIQUE else None)
        yield (rules, True) if unique_depth < MAX_UNIQUE_DEPTH else (and_(rules, not_(at_least(2))), False)


def check_demand(count: int) -> None:
    if count > MAX_DISTINCT_VALUES:
        raise PastLimit(f"{MAX_DISTINCT_VALUES} distinct keys or items that must be there")


class Run(NamedTuple):
    """All that a container still needs: so many matches of `value` outside `taken`, and its punctuation."""

    values: int
    value: Term
    taken: Term
    between: Term
    end: Term


class Sequel(Protocol):
    """What comes after a distinct value, up to the end of its array or object."""

    is_key: bool
    is_boundless: bool  # any key will do, so no later one can depend on this one being free
    taken: Term  # the spellings of the values before this one

    def given(self, taken: Term) -> Term:
        """The rest, with these values taken."""

    def run(self) -> Run | None: ...


class Written(metaclass=Interned):
    """A text in chunks, so that adding a byte does not copy it all."""

    def __init__(self, earlier: "Written | None", last: bytes) -> None:
        self.earlier, self.last = earlier, last

    def text(self) -> bytes:
        chunks, written = [self.last], self
        while written.earlier:
            written = written.earlier
            chunks.append(written.last)
        return b"".join(reversed(chunks))


class Distinct(Guarded):
    """The rest of a `value` that is not `taken`, and then its sequel. Its start is `earlier` and then `last`."""

    def __init__(self, value: Term, taken: Term, earlier: Written | None, last: bytes, sequel: Sequel) -> None:
        self.value, self.taken, self.earlier, self.last, self.sequel = value, taken, earlier, last, sequel
        self.min_length = value.min_length + 1

    def step(self, symbol: int) -> Term:
        value, taken, byte = derive(self.value, symbol), derive(self.taken, symbol), bytes([symbol])
        if value is EMPTY or (value is EPSILON and taken.nullable):
            longer = EMPTY
        elif value is EPSILON:
            longer = self._after(byte)
        elif len(self.last) < CHUNK_BYTES:
            longer = Distinct(value, taken, self.earlier, self.last + byte, self.sequel)
        else:
            longer = Distinct(value, taken, Written(self.earlier, self.last), byte, self.sequel)
        may_end_here = self.value.nullable and symbol in b",] \n"
        return any_of(longer, derive(self._ended(), symbol)) if may_end_here else longer

    def first_sets(self) -> Iterable[Charset]:
        return first_sets(self.value) | first_sets(self.taken) | first_sets(self._ended())

    def __str__(self) -> str:
        return f"<new>{self.looser()}"

    def _text(self) -> bytes:
        return (self.earlier.text() if self.earlier else b"") + self.last

    def _ended(self) -> Term:
        """What follows if the value ends here, as a number may at any digit."""
        return self._after(b"") if self.value.nullable and not self.taken.nullable else EMPTY

    def _after(self, more: bytes) -> Term:
        text = self._text() + more
        return self.sequel.given(_plus(self.sequel.taken, _spellings(text, self.sequel.is_key)))

    def _rest(self) -> Term:
        """What follows, as if this value were still free to use."""
        return self.sequel.given(self.sequel.taken)

    def _among(self, values: Term) -> Term:
        return EMPTY if values is EMPTY else follow(values, self._text())

    def search(self, endings: Endings) -> Search:
        """Finish the container first, then pick a value that neither the earlier nor those later ones use."""
        if not self.last and (run := self.sequel.run()) and (filled := self._fill(run, endings)):
            return filled
        rest = yield self._rest()
        if isinstance(rest, Failure):
            return rest
        later = self._among(_values_in(rest.text(), self.sequel.is_key))
        value = _match_except(self.value, either(self.taken, later), endings)
        if isinstance(value, Failure) and later is not EMPTY:
            value = _match_except(self.value, self.taken, endings)
            if isinstance(value, Rope):
                rest = yield self._after(value.text())
        if isinstance(value, Failure):
            return value
        return rest if isinstance(rest, Failure) else join(value, rest)

    def _fill(self, run: Run, endings: Endings) -> Rope | None:
        """Take all of a run's values from one list, which spares a search for each."""
        between, end = endings.of(run.between), endings.of(run.end)
        free = _spare_values(run, self.sequel.is_key, endings)[: run.values]
        if not between or not end or len(free) < run.values:
            return None
        return join(rope_of(between.text().join(free)), end)

    def looser(self) -> Term:
        return cat(self.value, self._rest())

    def plausible(self, trie: Trie, walker: Walker) -> Trie:
        """Each named key ends here as a free key that is taken, so hundreds of tokens would be suspects."""
        is_taken = self.sequel.is_boundless and trie is walker.lexemes.root and derive(self.taken, ord('"')).nullable
        return _tokens_where(trie, _starts_otherwise) if is_taken else trie

    def suspects(self, walker: Walker, trie: Trie) -> frozenset[int]:
        """The tokens that spell a value that is taken, or one that is needed later."""
        sequel, root = self.sequel, walker.lexemes.root
        run = None if sequel.is_boundless else sequel.run()
        if sequel.is_boundless or (run and len(_spare_values(run, sequel.is_key, walker.endings)) > run.values + SPARE):
            # No later value can depend on this one being free, unless the same token goes on to write it.
            going_on = [_reaching_another(node, sequel.is_key) for node in walker.walk(self.value, trie).exits]
            if sequel.is_boundless and trie in (root, _tokens_where(root, _starts_otherwise)):
                trie = _tokens_where(trie, _has_quote)  # only these few can end a key
            return _tokens_along(self.value, self.taken, trie).union(*going_on)
        needed = _values_needed(self.value, self._rest(), sequel.is_key, walker, trie)
        return _tokens_along(self.value, either(self.taken, self._among(needed)), trie)


def distinct(value: Term, taken: Term, sequel: Sequel) -> Term:
    return EMPTY if value is EMPTY else Distinct(value, taken, None, b"", sequel)


# The values that are taken


class Either(Term):
    """A union that keeps its two halves. Their derivatives are remembered, so a new value does not redo the old."""

    def __init__(self, older: Term, newer: Term) -> None:
        self.older, self.newer = older, newer
        self.count: int = _count(older) + _count(newer)
        self.nullable = older.nullable or newer.nullable

    def step(self, symbol: int) -> Term:
        return either(derive(self.older, symbol), derive(self.newer, symbol))

    def first_sets(self) -> Iterable[Charset]:
        return first_sets(self.older) | first_sets(self.newer)


def either(older: Term, newer: Term) -> Term:
    if older is EMPTY or newer is EMPTY or older is newer:
        return older if newer is EMPTY else newer
    return Either(older, newer)


def _count(values: Term) -> int:
    return values.count if isinstance(values, Either) else 1


def _plus(taken: Term, new: Term) -> Term:
    """Halves of equal size merge, as the digits of a binary counter carry. That keeps the tree shallow."""
    while isinstance(taken, Either) and _count(taken.newer) <= _count(new) < _count(taken.older):
        new, taken = Either(taken.newer, new), taken.older
    return either(taken, new)


def _spellings(text: bytes, is_key: bool) -> Term:
    """A key has one spelling, which lacks the opening quote."""
    return exactly(text) if is_key else Equal(text)


@memo
def _values_in(rest: bytes, are_keys: bool) -> Term:
    """The spellings of the distinct values in a text that starts just after one."""
    if b"," not in rest:
        return EMPTY
    allowance.spend(len(rest))
    if are_keys:
        pairs, _ = json.JSONDecoder(object_pairs_hook=list).raw_decode('{""' + rest.decode())
        return exactly(*[key_bytes(key) for key, _ in pairs[1:]])
    items, _ = json.JSONDecoder().raw_decode("[0" + rest.decode())
    values: Term = EMPTY
    for item in reversed(items[1:]):
        values = _plus(values, _equal(item))
    return values


def key_bytes(key: str) -> bytes:
    return usual_bytes(key, Style.JSON) + b'"'


class Equal(Lazy):
    """Every text that can be generated for the same value as `text`, whatever its spacing, escapes or key order."""

    def __init__(self, text: bytes) -> None:
        self.text = text

    def expand(self) -> Term:
        match value := json.loads(self.text):
            case str():
                return cat(QUOTE, spelled(literals(value), Style.JSON_ANY_ESCAPE))
            case list():
                items = [part for item in value for part in (COMMA, _equal(item))]
                return cat(exactly(b"["), SPACES, *items[1:], SPACES, exactly(b"]"))
            case dict():
                pairs = [_pair(key, item) for key, item in value.items()]
                return cat(exactly(b"{"), SPACES, InAnyOrder(*pairs) if pairs else EPSILON, SPACES, exactly(b"}"))
            case None | bool():
                return exactly(self.text)
        return all_spellings(canonical(value))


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


# Finding values that are free


def _match_except(value: Term, taken: Term, endings: Endings) -> Found:
    """A short match of `value` outside `taken`: leave the taken texts as cheaply as possible."""
    if isinstance(ending := endings.search(value), Failure):
        return ending
    queue = [(ending.size, b"", ending, value, taken)]
    visited: set[tuple[Term, Term]] = set()
    while queue:
        _, path, ending, value, taken = heapq.heappop(queue)
        if (value, taken) in visited:
            continue
        if taken is EMPTY or not follow(taken, ending.text()).nullable:
            return join(rope_of(path), ending)
        visited.add((value, taken))
        if len(visited) > MAX_SEARCH_STEPS:
            return Failure(f"{MAX_SEARCH_STEPS} states for one distinct value")
        for symbols in partition(first_sets(value) | first_sets(taken)):
            meter.work(200)
            byte = endings.of(Chars(symbols))
            if byte and (rest := endings.of(after := derive(value, byte.data[0]))):
                size = len(path) + 1 + rest.size
                heapq.heappush(queue, (size, path + byte.data, rest, after, derive(taken, byte.data[0])))
    return DEAD


@memo
def _spare_values(run: Run, are_keys: bool, endings: Endings) -> list[bytes]:
    """Some short values for a run that are not taken, and if there are enough, a few more than it needs."""
    count = 1 << (run.values + _count(run.taken) + SPARE).bit_length()  # rounded up, so that one list serves many
    key = (run.value, are_keys, count, endings)
    known = _lists.get(key) or _lists.put(key, _short_values(*key), 100 * count)
    allowance.spend(50 * len(known))
    return [text for text in known if not follow(run.taken, text).nullable]


def _short_values(value: Term, are_keys: bool, count: int, endings: Endings) -> list[bytes]:
    """Up to `count` matches of different values, the shortest first, in plain ASCII where there is a choice."""
    found: list[bytes] = []
    taken: Term = EMPTY
    queue = [(0, b"", value)]
    for _ in range(MAX_SEARCH_STEPS):
        if not queue or len(found) == count:
            break
        _, ranks, state = heapq.heappop(queue)
        text = ranks.translate(FILLER_ORDER)
        if state.nullable and not follow(taken, text).nullable:
            found.append(text)
            taken = _plus(taken, _spellings(text, are_keys))
        ending = endings.of(state)
        straight_on = next(ending.pieces())[:1] if ending else b""
        for byte in first_bytes(state) & endings.alphabet & PLAIN_BYTES.union(straight_on):
            meter.work(100)
            if rest := endings.of(after := derive(state, byte)):
                heapq.heappush(queue, (len(text) + 1 + rest.size, ranks + FILLER_RANK[byte : byte + 1], after))
    return found


# Finding the tokens to suspect


@memo
def _values_needed(value: Term, rest: Term, are_keys: bool, walker: Walker, trie: Trie) -> Term:
    """The values in the known endings of the container, wherever a token that runs past `value` may stop."""
    ending = walker.endings.of(rest)
    texts = {ending.text()} if ending else set()
    stack = [(node, rest, b"") for node in walker.walk(value, trie).exits]
    while stack:
        node, state, text = stack.pop()
        for byte, child, target in node.steps(state):
            longer = text + bytes([byte])
            stack.append((child, target, longer))
            if b"," in longer and (ending := walker.endings.of(target)):
                texts.add(longer + ending.text())
    return any_of(*[_values_in(text, are_keys) for text in sorted(texts)])


def _has_quote(text: bytes) -> bool:
    return b'"' in text


def _starts_otherwise(text: bytes) -> bool:
    return not text.startswith(b'"')


@functools.lru_cache(maxsize=6)
def _tokens_where(whole: Trie, test: Callable[[bytes], bool]) -> Trie:
    spans = []
    for start, stop, depth in whole.spans:
        for passes, run in itertools.groupby(whole.tokens.texts[start:stop], test):
            size = len(list(run))
            spans += [(start, start + size, depth)] if passes else []
            start += size
    return Trie(whole.tokens, spans)


@memo
def _reaching_another(exits: Trie, are_keys: bool) -> frozenset[int]:
    """Of the tokens that run past a value, those that may start the next item, or end the next key."""
    ids, texts = exits.tokens.ids, exits.tokens.texts
    pattern = re.compile(rb',.*".*"' if are_keys else rb",\s*\S", re.DOTALL)
    places = ((index, depth) for start, stop, depth in exits.spans for index in range(start, stop))
    return frozenset(ids[index] for index, depth in places if pattern.search(texts[index], depth))


@memo
def _tokens_along(value: Term, spellings: Term, trie: Trie) -> frozenset[int]:
    found: list[int] = []
    stack = [(trie, value, spellings)]
    while stack:
        meter.work(200)
        node, value, spellings = stack.pop()
        if spellings.nullable:
            found += node.everything()
            continue
        for byte, child, target in node.steps(spellings):
            if (rest := derive(value, byte)) is not EMPTY:
                stack.append((child, rest, target))
                if rest is not value:  # a state that loops has endless ways to differ
                    found += child.ended
    allowance.spend(40 * len(found))
    return frozenset(found)
