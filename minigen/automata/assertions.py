"""Anchors, word boundaries and lookaheads, turned into plain terms.

An assertion consumes nothing; it tests its neighbours. So a piece of pattern that holds one is kept as a function
from what must follow the piece to what must match at its start. Looking ahead is then an intersection. Looking
back needs only the kind of the previous character, so "what must follow" is one term for each kind.
"""

from collections.abc import Callable
from typing import NamedTuple

from minigen.automata import charset
from minigen.automata.terms import ANYTHING, EMPTY, EPSILON, Term, all_of, any_of, cat, chars, length, literals, negate

WORD = charset.union(charset.span(48, 57), charset.span(65, 90), charset.span(97, 122), charset.of("_"))
NEWLINE = charset.of("\n")
OTHER = charset.complement(charset.union(WORD, NEWLINE))


class Rest(NamedTuple):
    """What the rest of the text must match, by what came just before it."""

    at_start: Term
    after_newline: Term
    after_word: Term
    after_other: Term

    @classmethod
    def always(cls, term: Term) -> "Rest":
        return cls(term, term, term, term)


Piece = Term | Callable[[Rest], Rest]

STARTS_WORD = cat(chars(WORD), ANYTHING)
TEXT_START = Rest(ANYTHING, EMPTY, EMPTY, EMPTY)
LINE_START = Rest(ANYTHING, ANYTHING, EMPTY, EMPTY)
TEXT_END = Rest.always(EPSILON)
LAST_LINE_END = Rest.always(literals("", "\n"))
LINE_END = Rest.always(any_of(EPSILON, cat(chars(NEWLINE), ANYTHING)))
BOUNDARY = Rest(STARTS_WORD, STARTS_WORD, negate(STARTS_WORD), STARTS_WORD)
NO_BOUNDARY = Rest(length(1), ANYTHING, ANYTHING, ANYTHING)  # as in `re`, \B fails on the empty text
NO_BOUNDARY = Rest(*map(all_of, NO_BOUNDARY, map(negate, BOUNDARY)))


def before(piece: Piece, rest: Rest) -> Rest:
    if not isinstance(piece, Term):
        return piece(rest)
    if len(set(rest)) == 1:
        return Rest.always(cat(piece, rest.at_start))
    if len(set(rest[1:])) == 1:
        consumed = cat(all_of(piece, length(1)), rest.after_other)
    else:
        endings = [all_of(piece, cat(ANYTHING, chars(last))) for last in (NEWLINE, WORD, OTHER)]
        consumed = any_of(*map(cat, endings, rest[1:]))
    return Rest(*(any_of(consumed, term) if piece.nullable else consumed for term in rest))


def require(condition: Rest) -> Piece:
    return lambda rest: Rest(*map(all_of, rest, condition))


def lookahead(body: Piece, positive: bool) -> Piece:
    condition = before(body, Rest.always(ANYTHING))
    return require(condition if positive else Rest(*map(negate, condition)))


def in_sequence(pieces: list[Piece]) -> Piece:
    terms = [piece for piece in pieces if isinstance(piece, Term)]
    if len(terms) == len(pieces):
        return cat(*terms)

    def apply(rest: Rest) -> Rest:
        for piece in reversed(pieces):
            rest = before(piece, rest)
        return rest

    return apply


def either(pieces: list[Piece]) -> Piece:
    terms = [piece for piece in pieces if isinstance(piece, Term)]
    if len(terms) == len(pieces):
        return any_of(*terms)
    return lambda rest: Rest(*map(any_of, *(before(piece, rest) for piece in pieces)))


def whole_text(piece: Piece) -> Term:
    return before(piece, TEXT_END).at_start


def anywhere(piece: Piece) -> Term:
    return before(ANYTHING, before(piece, Rest.always(ANYTHING))).at_start
