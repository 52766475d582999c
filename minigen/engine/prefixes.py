"""The caches of finished requests, kept so that a new one can start from the longest prefix that it shares.

A finished request hands its cache over, with no copy. The least recently used go first when the byte limit is passed.
"""

import bisect
from collections.abc import Iterable
from typing import NamedTuple

from minigen.model.cache import KVCache

MAX_ENTRIES = 256


class Prefix(NamedTuple):
    tokens: list[int]
    cache: KVCache
    nbytes: int = 0


class PrefixCache:
    def __init__(self, limit_bytes: int, bytes_per_token: int) -> None:
        self.limit_bytes, self._bytes_per_token = limit_bytes, bytes_per_token
        self._entries: list[Prefix] = []  # least recently used first

    def longest(self, prompt: list[int], running: Iterable[Prefix]) -> tuple[int, KVCache | None]:
        """How much of a prompt some cache holds, and that cache. The last token is left, as its logits are needed."""
        candidates = [*self._entries, *running] if self.limit_bytes else []
        best = max(candidates, key=lambda entry: shared_length(entry.tokens, prompt), default=None)
        length = min(shared_length(best.tokens, prompt), len(prompt) - 1) if best else 0
        self._entries.sort(key=lambda entry: entry is best)
        return length, best.cache if best and length else None

    def add(self, tokens: list[int], cache: KVCache) -> None:
        tokens = tokens[: self.limit_bytes // self._bytes_per_token]
        if not tokens or any(shared_length(entry.tokens, tokens) == len(tokens) for entry in self._entries):
            return
        if cache.nbytes > self.limit_bytes:
            cache.shrink(len(tokens))
        entries = [entry for entry in self._entries if shared_length(entry.tokens, tokens) < len(entry.tokens)]
        entries.append(Prefix(tokens, cache, cache.nbytes))
        while len(entries) > MAX_ENTRIES or sum(entry.nbytes for entry in entries) > self.limit_bytes:
            del entries[0]
        self._entries = entries


def shared_length(first: list[int], second: list[int]) -> int:
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect(lengths, False, key=lambda length: first[:length] != second[:length])
