"""Terms: regular expressions with intersection and complement, and their derivatives.

The derivative of a term by a symbol is the term that the rest of the text must match (Brzozowski). Equal terms
are one object and `derive` remembers its answers, so terms are the states of a DFA that is built as it is walked.
A symbol is a character or a byte; `spelling.py` turns the one into the other.

Build terms with the lower-case functions, which simplify. That is what keeps the number of states finite.
"""

import math
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn, Self

from minigen.automata import charset
from minigen.automata.cache import allowance, memo
from minigen.automata.charset import Charset

Word = tuple[int, ...]
MAX_DEPTH = 16  # choices nested deeper are flattened, as `derive` recurses through them


class Registry:
    """Every live term, by hash alone: a key that held the fields would keep a recursive schema alive forever."""

    def __init__(self) -> None:
        self.terms: dict[int, weakref.ref[Term]] = {}
        allowance.watch(self)

    def clear(self) -> None:
        self.terms = {key: reference for key, reference in self.terms.copy().items() if reference()}


_registry = Registry()


class Interned(type):
    """Calling such a class twice with equal arguments gives one object, so `is` compares whole terms."""

    def __call__(cls, *fields: Any) -> Any:
        key = hash((cls, fields))
        reference = _registry.terms.get(key)
        term = reference and reference()
        if not term or type(term) is not cls or term.fields != fields:
            term = type.__call__(cls, *fields)
            term.fields = fields
            _registry.terms[key] = weakref.ref(term)
        return term


class Term(metaclass=Interned):
    """A set of texts. This base class is the empty set."""

    fields: tuple[Any, ...]
    nullable = False  # whether the empty text matches, which makes this an accepting state
    min_length = 0  # no match is shorter
    max_length: float = math.inf  # no match is longer
    depth = 0

    def step(self, symbol: int) -> "Term":
        """The derivative. Call `derive`, which remembers it."""
        return EMPTY

    def first_sets(self) -> Iterable[Charset]:
        """The sets that the next symbol is tested against. A symbol in none of them leads nowhere."""
        return ()

    def complement(self) -> "Term":
        """Every other text. Call `negate`, which remembers it."""
        return ANYTHING if self is EMPTY else Not(self)

    # Terms are compared with `is`, so a second object for the same term would give wrong answers.

    def __copy__(self, _: object = None) -> Self:
        return self

    __deepcopy__ = __copy__

    def __reduce__(self) -> NoReturn:
        raise TypeError("a guide's state cannot be pickled; keep its tokens, and advance by them again")


class Chars(Term):
    """One symbol from a set."""

    min_length = max_length = 1

    def __init__(self, symbols: Charset) -> None:
        self.symbols = symbols

    def step(self, symbol: int) -> Term:
        return EPSILON if charset.contains(self.symbols, symbol) else EMPTY

    def first_sets(self) -> Iterable[Charset]:
        return (self.symbols,)


class Words(Term):
    """Any of a finite set of literals: a keyword, or an enum of thousands."""

    def __init__(self, options: frozenset[Word]) -> None:
        lengths = list(map(len, options))
        self.options, self.min_length, self.max_length = options, min(lengths), max(lengths)
        self.nullable = self.min_length == 0
        allowance.spend(8 * sum(lengths))

    def step(self, symbol: int) -> Term:
        if len(self.options) > 16:
            return words(_by_first_symbol(self).get(symbol, ()))
        return words([word[1:] for word in self.options if word and word[0] == symbol])

    def first_sets(self) -> Iterable[Charset]:
        return {(word[0], word[0] + 1) for word in self.options if word}


class Cat(Term):
    """One term, then another. The head is never a Cat, so a chain of these is a stack of what is left to do."""

    def __init__(self, head: Term, tail: Term) -> None:
        self.head, self.tail = head, tail
        self.nullable = head.nullable and tail.nullable
        self.min_length = head.min_length + tail.min_length
        self.max_length = head.max_length + tail.max_length
        self.depth = max(head.depth, tail.depth) if head.nullable else head.depth

    def step(self, symbol: int) -> Term:
        if not self.head.nullable:
            return cat(derive(self.head, symbol), self.tail)
        return any_of(*[cat(derive(head, symbol), tail) for head, tail in self._splits()])

    def first_sets(self) -> Iterable[Charset]:
        if not self.head.nullable:
            return first_sets(self.head)
        return [symbols for head, _ in self._splits() for symbols in first_sets(head)]

    def _splits(self) -> Iterator[tuple[Term, Term]]:
        """Each part that the next symbol may belong to, with what follows it."""
        term: Term = self
        while isinstance(term, Cat):
            yield term.head, term.tail
            if not term.head.nullable:
                return
            term = term.tail
        yield term, EPSILON


class Repeat(Term):
    """From `low` to `high` copies. The counts are counters, so large ones cost nothing."""

    def __init__(self, body: Term, low: int, high: float) -> None:
        self.body, self.low, self.high = body, low, high
        self.nullable = low == 0
        self.min_length, self.max_length = low * body.min_length, high * body.max_length

    def step(self, symbol: int) -> Term:
        return cat(derive(self.body, symbol), repeat(self.body, max(self.low - 1, 0), self.high - 1))

    def first_sets(self) -> Iterable[Charset]:
        return first_sets(self.body)


class Combination(Term):
    parts: tuple[Term, ...]

    def first_sets(self) -> Iterable[Charset]:
        return [symbols for part in self.parts for symbols in first_sets(part)]


class Or(Combination):
    def __init__(self, *parts: Term) -> None:
        self.parts = parts
        self.nullable = any([part.nullable for part in parts])  # noqa: C419 (lists are faster here)
        self.min_length = min([part.min_length for part in parts])
        self.max_length = max([part.max_length for part in parts])
        self.depth = 1 + max([part.depth for part in parts])

    def step(self, symbol: int) -> Term:
        return any_of(*[derive(part, symbol) for part in self.parts])


class And(Combination):
    """An intersection. It can be empty without looking so; `endings.py` finds out."""

    def __init__(self, *parts: Term) -> None:
        self.parts = parts
        self.nullable = all(part.nullable for part in parts)
        self.min_length = max([part.min_length for part in parts] + [int(not self.nullable)])
        self.max_length = min([part.max_length for part in parts])

    def step(self, symbol: int) -> Term:
        return all_of(*[derive(part, symbol) for part in self.parts])


class Not(Term):
    def __init__(self, body: Term) -> None:
        self.body, self.nullable = body, not body.nullable

    def step(self, symbol: int) -> Term:
        return negate(derive(self.body, symbol))

    def first_sets(self) -> Iterable[Charset]:
        return (*first_sets(self.body), charset.ANY)


class Hinted(Term):
    """A term that knows where its short matches are."""

    def attempts(self) -> Iterable[Term]:
        """Subsets of this term to look for a short match in, the most promising first."""
        raise NotImplementedError


class Lazy(Hinted):
    """A term that is spelled out only when the text reaches it. This is how a schema can contain itself."""

    def expand(self) -> Term:
        raise NotImplementedError

    def attempts(self) -> Iterable[Term]:
        return (expansion(self),)

    def step(self, symbol: int) -> Term:
        return derive(expansion(self), symbol)

    def first_sets(self) -> Iterable[Charset]:
        return first_sets(expansion(self))


EMPTY = Term()  # matches nothing: the dead state, and "false"
EPSILON = Words(frozenset({()}))  # matches only the empty text
ANY_CHAR = Chars(charset.ANY)
ANYTHING = Repeat(ANY_CHAR, 0, math.inf)  # matches every text, and is "true"


def chars(symbols: Charset) -> Term:
    return Chars(symbols) if symbols else EMPTY


def words(options: Iterable[Word]) -> Term:
    unique = frozenset(options)
    if not any(unique):
        return EPSILON if unique else EMPTY
    return Words(unique)


@memo
def _by_first_symbol(term: Words) -> dict[int, list[Word]]:
    """One pass over a long list serves all of its derivatives."""
    rests: dict[int, list[Word]] = {}
    for word in filter(None, term.options):
        rests.setdefault(word[0], []).append(word[1:])
    return rests


def literals(*texts: str) -> Term:
    return words(tuple(map(ord, text)) for text in texts)


def exactly(*texts: bytes) -> Term:
    return words(map(tuple, texts))


def cat(*terms: Term) -> Term:
    if EMPTY in terms:
        return EMPTY
    result: Term = EPSILON
    for term in reversed(terms):
        if result is EPSILON:
            result = term
        elif term is not EPSILON:
            for part in reversed(list(sequence(term))) if isinstance(term, Cat) else (term,):
                too_deep = part.depth > MAX_DEPTH and isinstance(part, Or)
                result = (
                    any_of(*[cat(option, result) for option in parts_of(part, Or)]) if too_deep else Cat(part, result)
                )
    return result


def sequence(term: Term) -> Iterator[Term]:
    """The parts of a concatenation, in order."""
    while isinstance(term, Cat):
        yield term.head
        term = term.tail
    yield term


def repeat(body: Term, low: int = 0, high: float = math.inf) -> Term:
    if low > high or (body is EMPTY and low > 0):
        return EMPTY
    if high == 0 or body is EMPTY or body is EPSILON:
        return EPSILON
    return Repeat(body, 0 if body.nullable else low, high)


def length(low: int, high: float = math.inf) -> Term:
    """Any text of `low` to `high` characters."""
    return repeat(ANY_CHAR, low, high)


def as_length(term: Term) -> Repeat | None:
    return term if isinstance(term, Repeat) and term.body is ANY_CHAR else None


def parts_of(term: Term, kind: type[Combination]) -> tuple[Term, ...]:
    return term.parts if isinstance(term, kind) else (term,)


def _flatten(terms: Sequence[Term], kind: type[Combination], neutral: Term) -> dict[Term, None]:
    """The distinct operands, in order: a dict, because a set's order would vary from run to run."""
    return {part: None for term in terms if term is not neutral for part in parts_of(term, kind)}


def any_of(*terms: Term, depth: int = 0) -> Term:
    alive = [term for term in terms if term is not EMPTY]
    if len(alive) < 2:
        return alive[0] if alive else EMPTY
    parts = _flatten(alive, Or, EMPTY)
    if ANYTHING in parts:
        return ANYTHING
    # Options that start alike share their start, or an ambiguous schema would double them at every level.
    # `depth` counts how far that sharing has recursed: "a?a?a?..." would take it one level deeper for each part.
    alike: dict[object, list[Any]] = {}
    for part in parts:
        if isinstance(part, Not) and part.body in parts:
            return ANYTHING
        key = (part.head,) if isinstance(part, Cat) else Words if isinstance(part, Words) else part
        alike.setdefault(key if depth < MAX_DEPTH else part, []).append(part)
    merged = [group[0] if len(group) == 1 else _merge(group, depth) for group in alike.values()]
    return Or(*merged) if len(merged) > 1 else merged[0]


def _merge(group: list[Any], depth: int) -> Term:
    if isinstance(group[0], Words):
        return words(word for part in group for word in part.options)
    shared = []
    while all(isinstance(part, Cat) and part.head is group[0].head for part in group):
        shared.append(group[0].head)
        group = [part.tail for part in group]
    return cat(*shared, any_of(*group, depth=depth + 1))


def all_of(*terms: Term) -> Term:
    if EMPTY in terms:
        return EMPTY
    parts = _flatten(terms, And, ANYTHING)
    if len(parts) < 2:
        return next(iter(parts), ANYTHING)
    if any(isinstance(part, Not) and part.body in parts for part in parts):
        return EMPTY
    if EPSILON in parts:
        return EPSILON if all(part.nullable for part in parts) else EMPTY
    # Lists of literals become one list, and limits on length one limit.
    listed = next((part for part in parts if isinstance(part, Words)), None)
    options = listed.options if listed else frozenset()
    low, high = 0, math.inf
    others = []
    for part in parts:
        if isinstance(part, Words):
            options &= part.options
        elif listed and isinstance(part, Not) and isinstance(part.body, Words):
            options -= part.body.options
        elif limit := as_length(part):
            low, high = max(low, limit.low), min(high, limit.high)
        else:
            others.append(part)
    if listed:
        others.insert(0, words(word for word in options if low <= len(word) <= high))
    elif not any(low <= part.min_length and part.max_length <= high for part in others):
        others.append(length(low, high))
    if EMPTY in others or len(others) == 1:
        return EMPTY if EMPTY in others else others[0]
    both = And(*others)
    return both if both.min_length <= both.max_length else EMPTY


@memo
def negate(term: Term) -> Term:
    """The complement, pushed inward so that a Not never holds an And or an Or."""
    if isinstance(term, Not):
        return term.body
    if isinstance(term, Combination):
        return (any_of if isinstance(term, And) else all_of)(*map(negate, term.parts))
    if limit := as_length(term):
        longer = EMPTY if limit.high == math.inf else length(int(limit.high) + 1)
        return any_of(length(0, limit.low - 1), longer)
    return term.complement()


@memo
def derive(term: Term, symbol: int) -> Term:
    return term.step(symbol)


def follow(term: Term, symbols: Iterable[int]) -> Term:
    """What is left of `term` after a whole text."""
    tail: Term = EPSILON  # set aside while the symbols stay within the head, which saves a new state for each
    for symbol in symbols:
        if term.nullable:
            term, tail = cat(term, tail), EPSILON
        if tail is EPSILON and isinstance(term, Cat) and not term.head.nullable:
            tail, term = term.tail, term.head
        term = derive(term, symbol)
    return cat(term, tail)


@memo
def expansion(term: Lazy) -> Term:
    return term.expand()


@memo
def first_sets(term: Term) -> frozenset[Charset]:
    return frozenset(term.first_sets())


@memo
def edges(term: Term) -> tuple[tuple[Charset, Term], ...]:
    """The DFA's edges out of a state. Symbols that no test tells apart share one derivative."""
    targets: dict[Term, Charset] = {}
    for piece in charset.partition(first_sets(term)):
        target = derive(term, piece[0])
        if target is not EMPTY:
            targets[target] = charset.union(targets[target], piece) if target in targets else piece
    return tuple((symbols, target) for target, symbols in targets.items())
