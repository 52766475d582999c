"""Which tokens a term lets through.

A state is a stack of lexemes: a string's inside, whitespace, a key. What a lexeme does with the vocabulary does not
depend on what follows it. So each is walked once, for all schemas, giving the tokens that stay inside it and a
small trie of the tokens that run past its end; the next lexeme walks that trie. A new state costs a few lookups,
and a wide lexeme that has not been seen before costs milliseconds.
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from minigen.automata import charset
from minigen.automata.cache import allowance, memo
from minigen.automata.distinct import Distinct, Sequel
from minigen.automata.endings import Endings
from minigen.automata.spelling import Spelled, Style, spelled
from minigen.automata.terms import (
    EMPTY,
    And,
    Cat,
    Lazy,
    Or,
    Term,
    Words,
    all_of,
    any_of,
    as_length,
    derive,
    expansion,
    first_sets,
    follow,
    length,
    parts_of,
    sequence,
)
from minigen.automata.tokensets import Columns, Exits, SortedTokens, Trie

WIDE_NODES = 1500  # a trie walk that passes this many nodes starts again by columns
WIDE_BYTES = 20  # and a state with this many edges out does not try the trie at all
NOTHING: frozenset[Any] = frozenset()


class Block:
    """The tokens that end inside one lexeme: a few as `ids`, or many as `bits` (see `Columns`)."""

    def __init__(self, lexeme: Term, ids: frozenset[int] = NOTHING, bits: int = 0) -> None:
        self.lexeme, self.ids, self.bits = lexeme, ids, bits
        allowance.spend(40 * len(ids) + bits.bit_length() // 7)


class Walk(NamedTuple):
    """What a term does with the tokens of a trie."""

    blocks: frozenset[Block] = frozenset()
    exits: tuple[Trie, ...] = ()  # tokens that pass the term's end with bytes to spare
    suspects: frozenset[int] = frozenset()  # tokens that may repeat a distinct value, to be checked one by one


NO_WALK = Walk()


class Walker:
    def __init__(self, texts: Sequence[bytes], endings: Endings) -> None:
        self.endings, self.longest = endings, max(map(len, texts))
        self._sorted = SortedTokens(texts)
        self.root = Trie(self._sorted, [(0, len(self._sorted.ids), 0)])
        self.columns = Columns(self._sorted, len(texts))
        self.walk = memo(self._find_walk)
        self._exit_trie = memo(self._find_exit_trie)

    def _find_walk(self, term: Term, trie: Trie) -> Walk:
        if not self.endings.of(term):
            return NO_WALK
        if isinstance(term, Cat):
            return self._walk_in_turn(sequence(term), trie)
        if isinstance(term, Or):
            return self._walk_options(term, trie)
        if isinstance(term, Words) and len(term.options) == 1:
            return self._walk_literal(term, trie)
        if isinstance(term, Distinct):
            return self._walk_distinct(term, trie)
        if isinstance(term, Lazy) and not isinstance(term, Spelled):
            return self.walk(expansion(term), trie)
        if isinstance(term, Spelled) and (simpler := self._without_far_limits(term)) is not term:
            return self.walk(simpler, trie)
        return self._walk_lexeme(term, trie)

    def _walk_in_turn(self, terms: Iterable[Term], trie: Trie) -> Walk:
        walks: list[Walk] = []
        tries: Iterable[Trie] = [trie]
        for term in terms:
            latest = [self.walk(term, trie) for trie in tries]
            walks += latest
            if not (tries := {trie for walk in latest for trie in walk.exits}):
                break
        return _union(walks, tries)

    def _walk_options(self, term: Or, trie: Trie) -> Walk:
        walks = [self.walk(part, trie) for part in term.parts if not first_bytes(part).isdisjoint(trie.children)]
        exits = {trie for walk in walks for trie in walk.exits} | ({trie} if term.nullable else set())
        joined = _union(walks, exits)
        if not joined.suspects:
            return joined
        outright = (block.ids for walk in walks if not walk.suspects for block in walk.blocks)  # these need no check
        return joined._replace(suspects=joined.suspects.difference(*outright))

    def _walk_distinct(self, term: Distinct, trie: Trie) -> Walk:
        """Walk as if any value would do. Suspect the tokens that spell a value that is taken, or needed later."""
        rest = term.sequel.after(None)
        needed = self._values_needed(term.value, term.sequel, trie)
        suspects = self._tokens_along(term.value, any_of(term.taken, follow(needed, term.text)), trie)
        blocks, exits, nested = self._walk_in_turn([term.value, rest], trie)
        return Walk(blocks, exits, nested | suspects if nested else suspects)

    @memo
    def _values_needed(self, value: Term, sequel: Sequel, trie: Trie) -> Term:
        """The values in the known endings of the container, wherever a token that runs past `value` may stop."""
        rest = sequel.after(None)
        texts = {ending.text() for ending in [self.endings.of(rest)] if ending}
        stack = [(exit, rest, b"") for exit in self.walk(value, trie).exits]
        while stack:
            node, state, text = stack.pop()
            for byte, child, target in _steps(node, state):
                longer = text + bytes([byte])
                stack.append((child, target, longer))
                if b"," in longer and (ending := self.endings.of(target)):
                    texts.add(longer + ending.text())
        return any_of(*map(sequel.values_in, sorted(texts)))

    @memo
    def _tokens_along(self, value: Term, spellings: Term, trie: Trie) -> frozenset[int]:
        found: list[int] = []
        stack = [(trie, value, spellings)]
        while stack:
            node, value, spellings = stack.pop()
            if spellings.nullable:
                found += node.everything()
                continue
            for byte, child, target in _steps(node, spellings):
                if (rest := derive(value, byte)) is not EMPTY:
                    stack.append((child, rest, target))
                    if rest is not value:  # a state that loops has endless ways to differ
                        found += child.ended
        allowance.spend(40 * len(found))
        return frozenset(found) or NOTHING

    def _without_far_limits(self, term: Spelled) -> Term:
        """Drop a length limit that no single token can reach, so that a long string's states share one walk."""
        *others, last = parts_of(term.text, And)
        limit, reach = as_length(last), self.longest + 1
        if not limit or (limit.high < reach and limit.low < reach):
            return term
        if not others:
            return spelled(length(min(limit.low, reach)), term.style)
        if limit.low == 0 and self._room_needed(all_of(*others), term.style) + reach <= limit.high:
            return spelled(all_of(*others), term.style)
        return term

    @memo
    def _room_needed(self, text: Term, style: Style) -> int:
        """The longest ending that a token can leave in a string."""
        endings = map(self.endings.of, self.columns.run(spelled(text, style))[0])
        return max((ending.size for ending in endings if ending), default=0)

    def _walk_literal(self, literal: Words, trie: Trie) -> Walk:
        """Most lexemes are keys and punctuation, which are one path in the trie and need no derivatives."""
        ids: list[int] = []
        node = trie
        for byte in min(literal.options):
            if byte not in node.children:
                return Walk(_blocks(literal, ids)) if ids else NO_WALK
            node = node.children[byte]
            ids += node.ended
        return Walk(_blocks(literal, ids), (node,) if node.children else ())

    def _walk_lexeme(self, lexeme: Term, trie: Trie) -> Walk:
        if trie is self.root and len(first_bytes(lexeme)) >= WIDE_BYTES:
            return self._walk_columns(lexeme)
        ends: dict[Term, list[int]] = {}
        exits = []
        nodes = [(trie, lexeme)]
        for node, state in nodes:
            if len(nodes) > WIDE_NODES and trie is self.root:
                return self._walk_columns(lexeme)
            for _, child, target in _steps(node, state):
                if child.ended:
                    ends.setdefault(target, []).extend(child.ended)
                if child.children:
                    nodes.append((child, target))
                    if target.nullable:
                        exits.append(child)
        ids = [token for state, tokens in ends.items() if self.endings.of(state) for token in tokens]
        if len(exits) > 1:
            exits = [Trie(self._sorted, tuple(span for node in exits for span in node.spans))]
        return Walk(_blocks(lexeme, ids), (*exits, *[trie] * lexeme.nullable))

    def _walk_columns(self, lexeme: Term) -> Walk:
        ends, exits = self.columns.run(lexeme)
        bits = functools.reduce(operator.or_, (tokens for state, tokens in ends.items() if self.endings.of(state)), 0)
        tries = ([self._exit_trie(exits)] if exits.by_column else []) + [self.root] * lexeme.nullable
        return Walk(frozenset([Block(lexeme, bits=bits)]), tuple(tries))

    def _find_exit_trie(self, exits: Exits) -> Trie:
        """Many lexemes are left by the same tokens, and sharing their trie shares every walk that follows."""
        allowance.spend(sum(tokens.bit_length() // 7 for _, tokens in exits.by_column))
        return Trie(self._sorted, exits)


def _blocks(lexeme: Term, ids: list[int]) -> frozenset[Block]:
    return frozenset([Block(lexeme, frozenset(ids))]) if ids else NOTHING


def _union(walks: list[Walk], exits: Iterable[Trie]) -> Walk:
    walks = [walk for walk in walks if walk.blocks or walk.suspects]
    if not exits and (not walks or (len(walks) == 1 and not walks[0].exits)):
        return walks[0] if walks else NO_WALK
    return Walk(_merged([walk.blocks for walk in walks]), tuple(exits), _merged([walk.suspects for walk in walks]))


def _merged(sets: list[frozenset[Any]]) -> frozenset[Any]:
    """Usually at most one set has members, and it is shared rather than copied."""
    filled = [members for members in sets if members] or [NOTHING]
    if len(filled) > 1:
        allowance.spend(30 * sum(map(len, filled)))
    return filled[0].union(*filled[1:]) if len(filled) > 1 else filled[0]


def _steps(node: Trie, state: Term) -> list[tuple[int, Trie, Term]]:
    """The edges that a trie node and a state have in common."""
    children = node.children
    shared = children.keys() & first_bytes(state)
    return [(byte, children[byte], target) for byte in shared if (target := derive(state, byte)) is not EMPTY]


@memo
def first_bytes(state: Term) -> frozenset[int]:
    """Every byte that may come next, and perhaps some that lead nowhere."""
    return _members(first_sets(state))


@memo
def _members(charsets: frozenset[charset.Charset]) -> frozenset[int]:
    return frozenset(byte for symbols in charsets for span in charset.ranges(symbols) for byte in range(*span))
