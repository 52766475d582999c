"""The edges out of a state of the DFA. Symbols that no test tells apart share one derivative."""

import itertools

from minigen.core import charset
from minigen.core.charset import Charset
from minigen.core.memo import allowance, tabled
from minigen.core.terms import EMPTY, Term, derive, first_sets


@tabled
def edges(term: Term) -> tuple[tuple[Charset, Term], ...]:
    targets: dict[Term, Charset] = {}
    for piece in partition(first_sets(term)):
        target = derive(term, piece[0])
        if target is not EMPTY:
            targets[target] = charset.union(targets[target], piece) if target in targets else piece
    allowance.spend(100 * len(targets))
    return tuple((symbols, target) for target, symbols in targets.items())


@tabled
def partition(charsets: frozenset[Charset]) -> tuple[Charset, ...]:
    """Cut the symbols in `charsets` into the fewest pieces that lie wholly inside or outside each set."""
    toggles: dict[int, int] = {}
    for index, symbols in enumerate(charsets):
        for boundary in symbols:
            toggles[boundary] = toggles.get(boundary, 0) ^ (1 << index)
    allowance.spend(60 * len(toggles))
    pieces: dict[int, list[int]] = {}
    inside = 0  # one bit for each set that holds the current range
    for start, stop in itertools.pairwise(sorted(toggles)):
        inside ^= toggles[start]
        if inside:
            pieces.setdefault(inside, []).extend((start, stop))
    return tuple(map(tuple, pieces.values()))


@tabled
def first_bytes(state: Term) -> frozenset[int]:
    """Every byte that may come next, and perhaps some that lead nowhere."""
    return _bytes_in(first_sets(state))


@tabled
def _bytes_in(charsets: frozenset[Charset]) -> frozenset[int]:
    spans = [span for symbols in charsets for span in charset.ranges(symbols)]
    members = frozenset(byte for start, stop in spans for byte in range(start, min(stop, 256)))
    allowance.spend(40 * len(members))
    return members
