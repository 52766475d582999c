"""Reading a prompt once: a job starts from the longest prefix that a running or finished job has in its cache.

The caches of finished jobs are kept, and the least recently used go first when the byte limit is passed.
"""

from collections.abc import Sequence

import mlx.core as mx

from minigen.core.cache import KVCache
from minigen.core.job import Job

MAX_ENTRIES = 256
WORTH_WAITING = 16  # tokens that another job is about to read, for which it pays to wait a step
STRIDE = 256


class Prefixes:
    def __init__(self, limit_bytes: int, bytes_per_token: int) -> None:
        self.limit_bytes, self._bytes_per_token = limit_bytes, bytes_per_token
        self.entries: dict[KVCache, int] = {}  # with their bytes, least recently used first
        self.copies: list[mx.array] = []  # not computed yet; they go to the device with the next pass

    def start(self, job: Job, running: Sequence[Job], ahead: Sequence[Job]) -> bool:
        """Give a job what is known of its prompt. Returns False if it should wait for a job `ahead` to read more."""
        if not self.limit_bytes:
            return True
        sources = [*self.entries, *(other.cache for other in running)]
        best = max(sources, key=lambda cache: shared_length(cache.tokens, job.prompt))
        length = min(shared_length(best.tokens, job.prompt), len(job.prompt) - 1)  # the last token's logits are needed
        coming = max((shared_length(other.prompt, job.prompt) for other in ahead), default=0)
        if coming > length + WORTH_WAITING:
            return False
        if length:
            job.cache.layers, job.cache.tokens = best.first(length), job.prompt[:length]
            if best in self.entries:
                self.entries[best] = self.entries.pop(best)
        return True

    def add(self, cache: KVCache) -> None:
        tokens = cache.tokens[: self.limit_bytes // self._bytes_per_token]
        if not tokens or any(shared_length(entry.tokens, tokens) == len(tokens) for entry in self.entries):
            return
        kept = KVCache(len(tokens), len(tokens))
        kept.tokens, kept.layers = tokens, cache.layers
        if not 0 < _bytes_of(kept) <= self.limit_bytes:  # arrays of its own that fit are handed over, with no copy
            kept.layers = {layer: mx.contiguous(stored) for layer, stored in cache.first(len(tokens)).items()}
            self.copies += kept.layers.values()
        entries = {
            old: size for old, size in self.entries.items() if shared_length(old.tokens, tokens) < len(old.tokens)
        }
        entries[kept] = _bytes_of(kept)
        while len(entries) > MAX_ENTRIES or sum(entries.values()) > self.limit_bytes:
            del entries[next(iter(entries))]
        self.entries = entries


def _bytes_of(cache: KVCache) -> int:
    return sum(stored.nbytes for stored in cache.layers.values())


def shared_length(first: list[int], second: list[int]) -> int:
    length, most = 0, min(len(first), len(second))
    while length < most and first[length] == second[length]:
        same_stretch = length % STRIDE == 0 and first[length : length + STRIDE] == second[length : length + STRIDE]
        length += STRIDE if same_stretch else 1
    return min(length, most)
