"""From a term to its mask: a byte for each token, 1 if a completion is known after it."""

import collections
import functools
import operator
import threading
import weakref
from collections.abc import Iterable

from minigen.automata.completions import ANY_BYTES, Completer
from minigen.automata.limits import LRUCache
from minigen.core.memo import cache_budget, memo
from minigen.core.terms import Term, derive_all
from minigen.core.vocabulary import Vocabulary
from minigen.masks.fewest import FewestTokens
from minigen.masks.lexemes import Block
from minigen.masks.walks import Walker

MASK_CACHE_BYTES = 16 << 20


class VocabularyIndex:
    """What all the guides of one vocabulary share. Get it from `index_of`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.texts, self.eos_ids = vocabulary.tokens, vocabulary.eos_ids
        alphabet = frozenset(text[0] for text in self.texts if len(text) == 1)
        self.completer = ANY_BYTES if len(alphabet) == 256 else _completer_for(alphabet)
        self.walker = Walker(self.texts, self.completer)
        self.root, self.longest = self.walker.lexemes.root, self.walker.lexemes.longest
        self.fewest = FewestTokens(self.root)
        self._masks: LRUCache[bytes] = LRUCache(MASK_CACHE_BYTES)
        cache_budget.watch(self._masks)

    def mask(self, term: Term, with_duplicates: bool) -> bytes:
        """`with_duplicates` leaves in the tokens that only a stateful term would refuse."""
        walk = self.walker.walk(term, self.root, False)
        mask = self._union(walk.blocks, term.nullable)
        refused = self._refused(term) if walk.context_dependent and not with_duplicates else None
        return without(mask, refused) if refused else mask

    @memo
    def _refused(self, term: Term) -> list[int]:
        walk = self.walker.walk(term, self.root, False)
        offered = filter(self._union(walk.blocks, term.nullable).__getitem__, walk.context_dependent)
        return [token for token in offered if not self.completer.of(derive_all(term, self.texts[token]))]

    def token_classes(self, term: Term, max_bytes: int = -1) -> tuple[list[list[int]], frozenset[int]]:
        """Lists of tokens that leave the same completion, and the tokens that may not be like the rest of theirs.

        There are no lists if all those completions are known to fit in `max_bytes` bytes.
        """
        walk = self.walker.walk(term, self.root, True)
        return self._classes(walk.blocks) if walk.longest_completion > max_bytes else [], walk.context_dependent

    @memo
    def _classes(self, blocks: frozenset[Block]) -> list[list[int]]:
        """A token may be in several blocks, so each block splits the classes of those before it."""
        class_of: dict[int, int] = {}
        numbers: dict[object, int] = {}
        for block in blocks:
            counted = len(class_of)
            for token, end_state in block.end_states():
                class_of[token] = numbers.setdefault((class_of.get(token), block, end_state), len(numbers))
            cache_budget.spend(40 * (len(class_of) - counted))
        classes = collections.defaultdict(list)
        for token in sorted(class_of):
            classes[class_of[token]].append(token)
        return list(classes.values())

    def _union(self, blocks: frozenset[Block], may_end: bool) -> bytes:
        """Many states have the same blocks, and share their mask."""
        if known := self._masks.get((blocks, may_end)):
            return known
        wide = [block.flags for block in blocks if block.flags]
        if len(wide) > 1:
            wide = [functools.reduce(operator.or_, map(int.from_bytes, wide)).to_bytes(len(self.texts))]
        flags = bytearray(wide[0]) if wide else bytearray(len(self.texts))
        for block in blocks:
            set_flags(flags, block.ids, True)
        return self._masks.put((blocks, may_end), bytes(set_flags(flags, self.eos_ids, may_end)), len(flags) + 1000)


def set_flags(flags: bytearray, tokens: Iterable[int], value: bool) -> bytearray:
    for token in tokens:
        flags[token] = value
    return flags


def without(mask: bytes, tokens: Iterable[int]) -> bytes:
    return bytes(set_flags(bytearray(mask), tokens, False))


_completer_for = functools.lru_cache(maxsize=8)(Completer)
_indexes: "weakref.WeakKeyDictionary[Vocabulary, VocabularyIndex]" = weakref.WeakKeyDictionary()
_building = threading.RLock()  # an index takes a second and 50 MB, so requests that come together wait for the first


def index_of(vocabulary: Vocabulary) -> VocabularyIndex:
    if vocabulary not in _indexes:
        with _building:
            if vocabulary not in _indexes:
                _indexes[vocabulary] = VocabularyIndex(vocabulary)
    return _indexes[vocabulary]
