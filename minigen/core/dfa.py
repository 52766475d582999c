"""From a term to a DFA as an array, and from that to a mask: which tokens may come next.

`table[state, byte]` is the next state, so one gather moves any number of texts on by a byte. With the vocabulary laid
out as a trie, a gather for each level gives the state in which every token ends. That takes a few milliseconds.
"""

import bisect
import itertools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from minigen.core import charset
from minigen.core.charset import Charset
from minigen.core.errors import ConstraintError
from minigen.core.gathers import as_bytes, cpu, gather, view
from minigen.core.job import BaseGuide
from minigen.core.memo import memo
from minigen.core.regex import Parser
from minigen.core.terms import EMPTY, EPSILON, Term, derive, first_sets
from minigen.core.utf8 import to_bytes
from minigen.core.vocabulary import Vocabulary

DEAD = 0
MAX_STATES = 10_000
MAX_LEVELS = 16  # Llama 3 has 112 more, with so few nodes that a loop over them takes a tenth of the time


@dataclass(frozen=True)
class DFA:
    table: mx.array  # [states, 256]
    accepting: mx.array  # [states]
    start: int
    terms: list[Term]  # what is left to match in each state
    explored: int  # the states from this number on lay past the limit, and their rows are blank


def compile_regex(pattern: str) -> DFA:
    """The whole DFA over the UTF-8 bytes of a pattern's matches."""
    dfa = compile_term(to_bytes(Parser(pattern).parse()), MAX_STATES)
    if dfa.explored < len(dfa.terms):
        raise ConstraintError(f"the DFA of {pattern!r:.80} is past the limit of {MAX_STATES} states")
    return dfa


def compile_term(term: Term, max_states: int) -> DFA:
    """Number the derivatives of a term over bytes, the nearest first, until there are more than `max_states`."""
    numbers = {EMPTY: DEAD}
    start = numbers.setdefault(term, 1)
    terms, table = list(numbers), array("i")
    explored = 0
    while explored < len(terms) <= max_states:
        row = array("i", [DEAD]) * 256
        for symbols, target in transitions(terms[explored]):
            if target not in numbers:
                numbers[target] = len(terms)
                terms.append(target)
            for first, stop in charset.ranges(symbols):
                row[first:stop] = array("i", [numbers[target]]) * (stop - first)
        table += row
        explored += 1
    table += array("i", [DEAD]) * 256 * (len(terms) - explored)
    rows = memoryview(table).cast("B").cast("i", (len(terms), 256))
    return DFA(mx.array(rows), mx.array([term.nullable for term in terms]), start, terms, explored)  # type: ignore[arg-type]


@memo
def transitions(term: Term) -> tuple[tuple[Charset, Term], ...]:
    """Each state that follows this one, with the symbols that lead there. A class needs only one derivative."""
    targets: dict[Term, Charset] = {}
    for symbols in byte_classes(first_sets(term)):
        target = derive(term, symbols[0])
        if target is not EMPTY:
            targets[target] = charset.union(targets[target], symbols) if target in targets else symbols
    return tuple((symbols, target) for target, symbols in targets.items())


@memo
def byte_classes(charsets: frozenset[Charset]) -> tuple[Charset, ...]:
    """Sort the symbols of these sets into classes that no set tells apart. It works for characters too."""
    toggles: dict[int, int] = {}  # at each boundary, a bit for each set that starts or stops there
    for index, symbols in enumerate(charsets):
        for boundary in symbols:
            toggles[boundary] = toggles.get(boundary, 0) ^ (1 << index)
    classes: dict[int, list[int]] = {}
    inside = 0  # a bit for each set that holds the current range
    for start, stop in itertools.pairwise(sorted(toggles)):
        inside ^= toggles[start]
        if inside:
            classes.setdefault(inside, []).extend((start, stop))
    return tuple(map(tuple, classes.values()))


class TrieLevels:
    """A vocabulary as a trie. Each start of a token is a node, and those of one length are a level."""

    def __init__(self, tokens: Sequence[bytes]) -> None:
        starts = dict.fromkeys(text[:size] for text in tokens for size in range(len(text) + 1))
        self.nodes = tuple(sorted(starts, key=len))
        numbers = {node: number for number, node in enumerate(self.nodes)}
        self.parents = array("i", [numbers[node[:-1]] for node in self.nodes])
        self.node_of_token = mx.array([numbers[text] for text in tokens])
        self.levels = []  # each node's parent, counted within the level above, and its last byte
        borders = sorted({bisect.bisect_left(self.nodes, size, key=len) for size in range(MAX_LEVELS + 2)})
        for above, first, stop in zip(borders, borders[1:], borders[2:]):
            parents = [parent - above for parent in self.parents[first:stop]]
            self.levels.append((mx.array(parents), mx.array([node[-1] for node in self.nodes[first:stop]])))

    def run(self, dfa: DFA, start: int) -> mx.array:
        """The state at each node. The root counts as dead, since a token that has no text is never allowed."""
        states = mx.array([start])
        by_level = [mx.array([DEAD])]
        for parents, last_bytes in self.levels:
            states = gather(dfa.table, gather(states, parents), last_bytes)
            by_level.append(states)
        found, table = array("i", *as_bytes(mx.concatenate(by_level, stream=cpu.stream))), view(dfa.table)
        for parent, node in zip(self.parents[len(found) :], self.nodes[len(found) :]):
            found.append(table[found[parent], node[-1]])
        return mx.array(found)  # type: ignore[arg-type]


class DFAGuide(BaseGuide):
    """Masks from a whole DFA, whose state numbers are the guide's states. It assumes that each byte has a token."""

    def __init__(self, dfa: DFA, vocabulary: Vocabulary) -> None:
        self.dfa, self.vocabulary, self.start = dfa, vocabulary, dfa.start
        self.trie = TrieLevels(vocabulary.tokens)

    def mask(self, state: int) -> bytes:
        ends = gather(self.trie.run(self.dfa, state), self.trie.node_of_token)  # [vocabulary]
        allowed = bytearray(*as_bytes(mx.not_equal(ends, DEAD, stream=cpu.stream)))
        for token in self.vocabulary.eos_ids:
            allowed[token] = self.dfa.terms[state].nullable
        return bytes(allowed)

    def advance(self, state: int, token: int) -> int | None:
        for byte in self.vocabulary.tokens[token]:
            state = view(self.dfa.table)[state, byte]
        return None if state == DEAD else state

    def is_finished(self, state: int) -> bool:
        return self.dfa.terms[state] is EPSILON
