"""What one lexeme does with the tokens. A lexeme is a part of a state that is walked whole: a key, a number, the
inside of a string. Some tokens end inside it, and others run past its end, where the next lexeme takes them on.

None of this depends on what follows the lexeme, so each is walked once, for all constraints. A narrow one costs
microseconds, and a wide one milliseconds.
"""

import collections
import functools
import itertools
import operator
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from minigen.automata.boolean import without_length
from minigen.automata.columns import Columns, Cut
from minigen.automata.edges import first_bytes
from minigen.automata.endings import Endings
from minigen.automata.limits import Recent
from minigen.automata.spelling import QUOTE, Spelled, Style, spelled, usual_bytes
from minigen.automata.trie import SortedTokens, Trie
from minigen.core.memo import allowance, memo, meter
from minigen.core.terms import ANYTHING, Repeat, Term, Words, sequence

COSTLY_CACHE_BYTES = 32 << 20
LARGE_BLOCK = 300
COSTLY_NODES = 20
WIDE_TOKENS = 4000  # a trie of fewer tokens is always walked node by node
WIDE_NODES = 1500  # in a larger one, a walk that passes this many nodes starts again by columns
WIDE_BYTES = 20  # and a state with this many edges out goes by columns at once

# One character of a JSON string, or as much of it as a token holds.
JSON_CHARACTER = re.compile(rb'\\u[dD][89abAB].{0,8}|\\u.{0,4}|\\.?|[^"\x80-\xbf][\x80-\xbf]*|(".*)', re.DOTALL)
CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class Need(NamedTuple):
    """What is still to be written in a lexeme."""

    characters: int
    size: int


class Block:
    """The tokens that end inside a lexeme, in groups that leave the same to do: a few in `lists`, or many as bits."""

    __slots__ = ("lists", "ids", "groups", "bits", "is_large")

    def __init__(self, lists: Sequence[Sequence[int]] = (), groups: dict[Need, int] | None = None) -> None:
        self.lists, self.groups = tuple(map(tuple, lists)), groups or {}
        self.ids = tuple(itertools.chain(*lists))
        self.bits = functools.reduce(operator.or_, self.groups.values(), 0)
        self.is_large = bool(self.bits) or len(self.ids) > LARGE_BLOCK
        allowance.spend(300 + 50 * len(lists) + 16 * len(self.ids))


class Walk(NamedTuple):
    """What a term does with the tokens of a trie, reading at least one byte of each."""

    blocks: frozenset[Block] = frozenset()
    exits: tuple[Trie, ...] = ()  # tokens that pass the term's end with bytes to spare
    suspects: frozenset[int] = frozenset()  # tokens that may yet be refused, and must be checked one by one


NO_WALK = Walk()


class Lexemes:
    def __init__(self, texts: Sequence[bytes], endings: Endings) -> None:
        self.texts, self.endings, self.longest = texts, endings, max(map(len, texts))
        self._sorted = SortedTokens(texts)
        self.root = Trie(self._sorted, [(0, len(self._sorted.ids), 0)])
        self.columns = Columns(texts, self._sorted)
        self._character_counts = _count_characters(texts)
        self._costly: Recent[Walk] = Recent(COSTLY_CACHE_BYTES)  # the walks that are worth keeping longer
        self._exit_tries: Recent[Trie] = Recent(COSTLY_CACHE_BYTES // 2)
        allowance.watch(self._costly)
        self._at_most = functools.cache(self._find_at_most)

    def walk(self, lexeme: Term, trie: Trie) -> Walk:
        if isinstance(lexeme, Spelled) and lexeme.closer is QUOTE and trie is self.root:
            text, limit = without_length(lexeme.text)
            if limit and limit is not ANYTHING and (text is ANYTHING or limit.low == 0):
                return self._walk_limited(spelled(text, lexeme.style), limit)
        if isinstance(trie, WideTrie):
            return self._walk_columns(lexeme, trie)
        if walk := self._costly.get((lexeme, trie)):
            return walk
        if words := words_in(lexeme):
            return self._walk_words(words, trie)
        may_be_wide = self._is_large(trie)
        if may_be_wide and len(first_bytes(lexeme)) >= WIDE_BYTES:
            return self._walk_columns(lexeme, trie)
        return self._walk_nodes(lexeme, trie, may_be_wide)

    @memo
    def _is_large(self, trie: Trie) -> bool:
        return not isinstance(trie.spans, Cut) and trie.size() > WIDE_TOKENS

    def _walk_words(self, words: Iterable[bytes], trie: Trie) -> Walk:
        """Most lexemes are keys and punctuation, which are paths in the trie and need no derivatives."""
        ids: set[tuple[int, ...]] = set()
        exits = []
        for word in filter(None, words):
            meter.work(100)
            node = trie
            is_writable = self.endings.alphabet.issuperset(word)
            for index, byte in enumerate(word, 1):
                if byte not in node.children:
                    break
                node = node.children[byte]
                if is_writable or self.endings.alphabet.issuperset(word[index:]):
                    ids.add(node.ended)
            else:
                exits.append(node)
        return self._walk_of(list(filter(None, ids)), exits)

    def _walk_nodes(self, lexeme: Term, trie: Trie, may_be_wide: bool) -> Walk:
        ends: dict[Term, list[int]] = {}
        exits = []
        nodes = [(trie, lexeme)]
        for node, state in nodes:
            if may_be_wide and len(nodes) > WIDE_NODES:
                return self._walk_columns(lexeme, trie)
            for _, child, target in node.steps(state):
                if child.ended:
                    ends.setdefault(target, []).extend(child.ended)
                if child.children:
                    nodes.append((child, target))
                    if target.nullable:
                        exits.append(child)
        meter.work(200 * len(nodes))
        walk = self._walk_of([ids for state, ids in ends.items() if self.endings.of(state)], exits)
        return self._costly.put((lexeme, trie), walk, 2000 + 100 * len(nodes)) if len(nodes) > COSTLY_NODES else walk

    def _walk_of(self, ids: Sequence[Sequence[int]], exits: list[Trie]) -> Walk:
        exits = [node for node in exits if node.children]
        if len(exits) > 1:
            exits = [self._merged(frozenset(exits))]
        return Walk(frozenset([Block(ids)] if ids else ()), tuple(exits)) if ids or exits else NO_WALK

    def _walk_columns(self, lexeme: Term, trie: Trie) -> Walk:
        key = (lexeme, trie, "by columns")
        return self._costly.get(key) or self._keep(key, *self.columns.run(lexeme, self._cut(trie), self._need))

    def _keep(self, key: Hashable, groups: dict[Need, int], exits: Cut) -> Walk:
        size = sum(bits.bit_length() // 7 for bits in groups.values())
        allowance.spend(size // 4)
        walk = Walk(frozenset([Block(groups=groups)]), (self._trie_of(exits),) if exits.by_column else ())
        return self._costly.put(key, walk, 2 * size)

    # Many lexemes are left by the same tokens, and sharing their trie shares every walk that follows.

    def _merged(self, nodes: frozenset[Trie]) -> Trie:
        if trie := self._exit_tries.get(nodes):
            return trie
        trie = Trie(self._sorted, [span for node in nodes for span in node.spans])
        return self._exit_tries.put(nodes, trie, 1000 * len(nodes))

    def _trie_of(self, exits: Cut) -> Trie:
        if trie := self._exit_tries.get(exits):
            return trie
        count = exits.size()
        trie = WideTrie(self._sorted, exits) if count > WIDE_TOKENS else Trie(self._sorted, exits)
        return self._exit_tries.put(exits, trie, len(self.texts) * 2 + 500 * min(count, WIDE_TOKENS))

    @memo
    def _cut(self, trie: Trie) -> Cut:
        if isinstance(trie.spans, Cut):
            return trie.spans
        return self.columns.everything if trie is self.root else self.columns.cut_of(trie.spans)

    @memo
    def _need(self, state: Term) -> Need | None:
        """None for a dead end. A state within a character is the rest of its bytes, and then the rest of the text."""
        if not (ending := self.endings.of(state)):
            return None
        text = sequence(state)[-1]
        rest = self.endings.inside[text.style].of(text.text) if isinstance(text, Spelled) else None
        return Need(rest.length if rest else 0, ending.size)

    def _walk_limited(self, string: Term, limit: Repeat) -> Walk:
        """A string of limited length has new states all the way. So walk it without the limit, and then count."""
        [block], tries, _ = self._walk_columns(string, self.root)
        low = min(limit.low, self.longest + 1)
        high = int(min(limit.high, self.longest + max((need.characters for need in block.groups), default=0)))
        if walk := self._costly.get((string, low, high)):
            return walk
        long_enough = ~self._at_most(low - 1)
        kept: dict[Need, int] = collections.defaultdict(int)
        for need, tokens in block.groups.items():
            tokens &= self._at_most(min(high - need.characters, self.longest))
            kept[need] |= tokens & long_enough
            for count in range(low) if need.size else ():  # such a token leaves the string open, and too short
                just_so_many = self._at_most(count) & ~self._at_most(count - 1)
                kept[Need(low - count, need.size + low - count)] |= tokens & just_so_many
        exits = self._cut(tries[0]) if tries else Cut(self.columns, ())
        exits = exits.only(self._at_most(min(high, self.longest)) & long_enough)
        return self._keep((string, low, high), {need: tokens for need, tokens in kept.items() if tokens}, exits)

    def _find_at_most(self, count: int) -> int:
        """The tokens that begin at most this many characters of a JSON string."""
        if count < 0:
            return 0
        return self.columns.bits(self._character_counts.translate(bytes(size <= count for size in range(256))))


class WideTrie(Trie):
    """So many tokens that it is walked by columns and never opened, as those that leave a free text are."""

    __slots__ = ()


def words_in(lexeme: Term) -> Iterable[bytes] | None:
    """A lexeme's matches, if it is a plain list."""
    if isinstance(lexeme, Words):
        return (word.encode("latin-1") for word in lexeme.options)
    if isinstance(lexeme, Spelled) and isinstance(lexeme.text, Words) and lexeme.style is not Style.JSON_ANY_ESCAPE:
        closer = b'"' if lexeme.closer is QUOTE else b""
        return (usual_bytes(word, lexeme.style) + closer for word in lexeme.text.options)
    return None


def _count_characters(texts: Sequence[bytes]) -> bytes:
    counts = [len(text.translate(None, CONTINUATION_BYTES)) for text in texts]
    for token, text in enumerate(texts):
        if b'"' in text or b"\\" in text:
            counts[token] = JSON_CHARACTER.findall(text).count(b"")  # the one group takes the quote and all after it
    return bytes(min(count, 255) for count in counts)
