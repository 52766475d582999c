"""From a state to its mask, an array with a boolean for each token.

A walk gives the tokens as a few shared blocks, so states that allow the same tokens share one array. Building an
array takes some tens of microseconds, and finding one that is kept takes two lookups.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Iterable

import mlx.core as mx

from minigen.automata.cache import memo
from minigen.automata.endings import ANY_BYTES, Endings
from minigen.automata.terms import EMPTY, EPSILON, Term, follow
from minigen.automata.tokensets import as_mask
from minigen.automata.walks import NOTHING, Block, Walker
from minigen.core.vocabulary import Vocabulary

CACHED_MASKS = 256


class Masker:
    """The masks of one vocabulary. Use `masker_for`, so that its work is shared."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.texts, self.eos_ids = vocabulary.tokens, vocabulary.eos_ids
        alphabet = frozenset(text[0] for text in self.texts if len(text) == 1)
        self.endings = ANY_BYTES if len(alphabet) == 256 else Endings(alphabet)
        self.walker = Walker(self.texts, self.endings)
        self._recipe = memo(self._find_recipe)
        self._array = functools.lru_cache(maxsize=CACHED_MASKS)(self._build_array)
        self._flags = functools.lru_cache(maxsize=32)(self._find_flags)

    def mask(self, state: Term, with_repeats: bool = False) -> mx.array:
        """`with_repeats` also lets through tokens that would repeat a distinct value."""
        return self._array(*self._recipe(state, with_repeats))

    def advance(self, state: Term, token: int) -> Term:
        """The state after a token, or EMPTY if the mask forbids it."""
        if token in self.eos_ids:
            return EPSILON if state.nullable else EMPTY
        following = follow(state, self.texts[token]) if self.texts[token] else EMPTY
        return following if self.endings.of(following) else EMPTY

    def mask_where(self, state: Term, accept: Callable[[Term], bool]) -> mx.array:
        """The mask, less the tokens whose next state `accept` turns down. One token stands for a group of its like."""
        blocks, banned, complete = self._recipe(state, False)
        bits = 0
        for block in blocks:
            for group in self.walker.columns.run(block.lexeme)[0].values() if block.bits else ():
                shortest = self.walker.columns.shortest(group)
                bits |= group & block.bits if accept(self.advance(state, shortest)) else 0
        ids = (token for block in blocks for token in block.ids if accept(self.advance(state, token)))
        return self._build_array([Block(EMPTY, frozenset(ids), bits)], banned, complete)

    def _find_recipe(self, state: Term, with_repeats: bool) -> tuple[frozenset[Block], frozenset[int], bool]:
        blocks, _, suspects = self.walker.walk(state, self.walker.root)
        if with_repeats or not suspects:
            return blocks, NOTHING, state.nullable
        wide = self._flags(frozenset(block for block in blocks if block.bits))
        offered = set(filter(wide.__getitem__, suspects)).union(*(suspects & block.ids for block in blocks))
        return blocks, frozenset(token for token in offered if self.advance(state, token) is EMPTY), state.nullable

    def _build_array(self, blocks: Iterable[Block], banned: frozenset[int], complete: bool) -> mx.array:
        flags = bytearray(self._flags(frozenset(block for block in blocks if block.bits)))
        for block in blocks:
            for token in block.ids:
                flags[token] = 1
        for token in banned:
            flags[token] = 0
        for token in self.eos_ids:
            flags[token] = complete
        return as_mask(flags)

    def _find_flags(self, blocks: frozenset[Block]) -> bytes:
        return self.walker.columns.flags(functools.reduce(operator.or_, (block.bits for block in blocks), 0))


_maskers: "weakref.WeakKeyDictionary[Vocabulary, Masker]" = weakref.WeakKeyDictionary()


def masker_for(vocabulary: Vocabulary) -> Masker:
    if vocabulary not in _maskers:
        _maskers[vocabulary] = Masker(vocabulary)
    return _maskers[vocabulary]
