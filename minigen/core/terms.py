"""Terms: regular expressions as objects, and their derivatives.

The derivative of a term by a symbol is the term that the rest of the text must match (Brzozowski, 1964): `a(ha)+!`
by "a" is `(ha)+!`, and that by "h" is `a(ha)*!`. Equal terms are one object and `derive` remembers its answers, so
terms are the states of a DFA that is built as it is walked. A symbol is a character or a byte.

Build terms with the lower-case functions, which simplify. That keeps the number of states finite, and makes EMPTY
the only term that nothing matches.
"""

import math
from collections.abc import Iterable

from minigen.core import charset
from minigen.core.charset import Charset
from minigen.core.interned import Interned
from minigen.core.memo import MemoTable, cache_budget, memo


class Term(metaclass=Interned):
    """A set of texts. This base class is the empty set."""

    nullable = False  # whether the empty text matches, which makes this an accepting state
    min_length = 0  # no match is shorter; only the layers above the core use this, and `first_sets`

    def step(self, symbol: int) -> "Term":
        """The derivative. Call `derive`, which remembers it."""
        return EMPTY

    def first_sets(self) -> Iterable[Charset]:
        """The sets that the next symbol is tested against. A symbol in none of them leads nowhere."""
        return ()

    def __str__(self) -> str:
        return "∅" if self is EMPTY else f"<{type(self).__name__}>"


class Chars(Term):
    """One symbol from a set."""

    min_length = 1

    def __init__(self, symbols: Charset) -> None:
        self.symbols = symbols

    def step(self, symbol: int) -> Term:
        return EPSILON if charset.contains(self.symbols, symbol) else EMPTY

    def first_sets(self) -> Iterable[Charset]:
        return [self.symbols]

    def __str__(self) -> str:
        return charset.show(self.symbols)


class Words(Term):
    """Any of a finite set of texts: a keyword, or a list of thousands."""

    def __init__(self, options: frozenset[str]) -> None:
        self.options = options
        self.min_length = min(map(len, options))
        self.nullable = self.min_length == 0
        cache_budget.spend(100 * len(options) + sum(map(len, options)))

    def step(self, symbol: int) -> Term:
        first = chr(symbol)
        return literals(*[word[1:] for word in self.options if word.startswith(first)])

    def first_sets(self) -> Iterable[Charset]:
        return {charset.span(ord(word[0]), ord(word[0])) for word in self.options if word}

    def __str__(self) -> str:
        shown = ["".join(charset.show_symbol(ord(letter)) for letter in word) or "ε" for word in sorted(self.options)]
        return shown[0] if len(shown) == 1 else f"({'|'.join(shown)})"


class Repeat(Term):
    """From `low` to `high` copies. The counts are counters, so large ones cost nothing."""

    def __init__(self, body: Term, low: int, high: float) -> None:
        self.body, self.low, self.high = body, low, high
        self.nullable = low == 0
        self.min_length = low * body.min_length

    def step(self, symbol: int) -> Term:
        return cat(derive(self.body, symbol), self.one_fewer())

    def first_sets(self) -> Iterable[Charset]:
        return first_sets(self.body)

    def one_fewer(self) -> Term:
        return repeat(self.body, max(self.low - 1, 0), self.high - 1)

    def __str__(self) -> str:
        high = "" if self.high == math.inf else self.high
        counts = f"{{{self.low}}}" if self.low == high else f"{{{self.low},{high}}}"
        counts = {"{0,}": "*", "{1,}": "+", "{0,1}": "?"}.get(counts, counts)
        return f"{self.body}{counts}" if isinstance(self.body, Chars | Or) else f"({self.body}){counts}"


class Compound(Term):
    """A sequence or a choice. The next symbol belongs to a head of its `linear_form`, and the rest waits."""

    def step(self, symbol: int) -> Term:
        moved = [(derive(head, symbol), tail) for head, tail in linear_form(self)]
        return any_of(*[cat(rest, tail) for rest, tail in moved if rest is not EMPTY])

    def first_sets(self) -> Iterable[Charset]:
        return [symbols for head, _ in linear_form(self) for symbols in first_sets(head)]


class Cat(Compound):
    """One term, then another. The head is never a Cat, so a chain of these is a stack of what is left to do."""

    def __init__(self, head: Term, tail: Term) -> None:
        self.head, self.tail = head, tail
        self.nullable = head.nullable and tail.nullable
        self.min_length = head.min_length + tail.min_length

    def __str__(self) -> str:
        return "".join(map(str, sequence(self)))


class Or(Compound):
    """Any one of several terms, none of which is an Or."""

    def __init__(self, *parts: Term) -> None:
        self.parts = parts
        self.nullable = any(part.nullable for part in parts)
        self.min_length = min([part.min_length for part in parts])
        heads = [part.head for part in parts if isinstance(part, Cat)]
        # Whether an option itself starts with a choice, as in (a|b)c|d or a?c|d. `linear_form` takes such a one apart.
        self.is_nested = any(isinstance(head, Or) or head.nullable for head in heads)

    def __str__(self) -> str:
        return f"({'|'.join(map(str, self.parts))})"


EMPTY = Term()  # matches nothing: the dead state
EPSILON = Words(frozenset({""}))  # matches only the empty text
ANY_CHAR = Chars(charset.ANY)
ANYTHING = Repeat(ANY_CHAR, 0, math.inf)  # matches every text of characters


def chars(symbols: Charset) -> Term:
    return Chars(symbols) if symbols else EMPTY


def literals(*texts: str) -> Term:
    return Words(frozenset(texts)) if texts else EMPTY


def exactly(*texts: bytes) -> Term:
    """Like `literals`, with bytes for symbols."""
    return literals(*[text.decode("latin-1") for text in texts])


def repeat(body: Term, low: int = 0, high: float = math.inf) -> Term:
    if low > high or (body is EMPTY and low > 0):
        return EMPTY
    if high == 0 or body is EMPTY or body is EPSILON:
        return EPSILON
    return Repeat(body, 0 if body.nullable else low, high)


def cat(*terms: Term) -> Term:
    if EMPTY in terms:
        return EMPTY
    result: Term = EPSILON
    for term in reversed(terms):
        if result is EPSILON:
            result = term
        elif term is not EPSILON:
            for part in reversed(sequence(term)) if isinstance(term, Cat) else [term]:
                result = Cat(part, result)
    return result


def any_of(*terms: Term) -> Term:
    if len(terms) < 2:
        return terms[0] if terms else EMPTY
    # A dict keeps each option once. A set would too, but its order would vary from run to run.
    options = {option: None for term in terms if term is not EMPTY for option in options_of(term)}
    lists = [option.options for option in options if isinstance(option, Words)]
    if len(lists) > 1:  # several lists of words become one, as a long list is far cheaper than many options
        merged = Words(frozenset().union(*lists))
        options = {merged if isinstance(option, Words) else option: None for option in options}
    if len(options) < 2:
        return next(iter(options), EMPTY)
    return ANYTHING if ANYTHING in options else Or(*options)


def options_of(term: Term) -> tuple[Term, ...]:
    return term.parts if isinstance(term, Or) else (term,)


def head_and_tail(term: Term) -> tuple[Term, Term]:
    return (term.head, term.tail) if isinstance(term, Cat) else (term, EPSILON)


def sequence(term: Term) -> list[Term]:
    """The parts of a concatenation, in order."""
    parts = []
    while isinstance(term, Cat):
        parts.append(term.head)
        term = term.tail
    return [*parts, term]


def linear_form(term: Term) -> list[tuple[Term, Term]]:
    """Each head that the next symbol may belong to, with its tail (Antimirov, 1996). In a?b|c they are a?, b and c.

    Options that start alike share their head: ab|ac has only a, followed by b|c. Or an ambiguous pattern could
    double its options at every symbol.
    """
    if isinstance(term, Cat) and not term.head.nullable and not isinstance(term.head, Or):
        return [(term.head, term.tail)]  # the usual case
    return _full_linear_form(term)


@memo
def _full_linear_form(term: Term) -> list[tuple[Term, Term]]:
    tails: dict[Term, list[Term]] = {}
    waiting, seen = [term], set()
    while waiting:
        term = waiting.pop()
        if term in seen or term is EPSILON:
            continue
        seen.add(term)
        head, tail = head_and_tail(term)
        if isinstance(head, Or) and (tail is EPSILON or head.is_nested):  # so choices do not nest ever deeper
            waiting += [cat(option, tail) for option in reversed(head.parts)]
        else:
            tails.setdefault(head, []).append(tail)
            if head.nullable:
                waiting.append(tail)
    return [(head, any_of(*after)) for head, after in tails.items()]


@memo
def _derivatives_by(symbol: int) -> MemoTable[Term, Term]:
    return MemoTable(lambda term: term.step(symbol))  # one column of the DFA, as far as it has been walked


def derive(term: Term, symbol: int) -> Term:
    return _derivatives_by(symbol)[term]


def derive_all(term: Term, symbols: Iterable[int]) -> Term:
    """What is left of `term` after a whole text."""
    for symbol in symbols:
        term = derive(term, symbol)
    return term


@memo
def first_sets(term: Term) -> frozenset[Charset]:
    return frozenset(term.first_sets())
