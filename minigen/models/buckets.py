"""A bucketed KV cache for a GPU, where each kernel costs a launch: rows share arrays, so that one call serves them all.

A bucket holds rows of about one length, a slot for each. Its room is a power of two, so a row takes at most twice what
it needs, and a long row never makes short ones long. A row that outgrows its bucket moves to the next.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from minigen.core.cache import BLOCK, Cache, Row, first_visible, round_up, visible
from minigen.core.llama import Attend, Layer, Llama, Transform

# Metal's kernel for up to 8 queries takes them only while their number, times the heads that share keys, is at most 32.
FEW_QUERIES, MAX_GROUPED_QUERIES = 8, 32
SHARED_WIDTH = 4  # tokens; a longer row is a chunk of a prompt, and gets attention calls of its own


@dataclass(eq=False)
class Bucket:
    room: int
    capacity: int  # slots, used or not
    layers: list[list[mx.array]]  # for each, the keys and the values: [capacity, kv_heads, room, head_dim]


class Slot(Cache):
    """A row's place in a bucket. Until its first pass it has none, and holds any `prefix` that it starts from."""

    def __init__(self, expected: int) -> None:
        self.expected, self.tokens = expected, []
        self.place: tuple[Bucket, int] | None = None
        self.prefix: list[mx.array] = []  # for each layer: [2, kv_heads, tokens, head_dim]

    def arrays(self) -> list[mx.array]:
        return [stored for both in self.place[0].layers for stored in both] if self.place else self.prefix

    def first(self, length: int) -> list[mx.array]:
        if self.place is None:
            return [stored[:, :, :length] for stored in self.prefix]
        bucket, index = self.place
        return [mx.stack([stored[index, :, :length] for stored in both]) for both in bucket.layers]

    def start_from(self, tokens: list[int], first: list[mx.array]) -> None:
        self.prefix, self.tokens = first, tokens


class BucketedCaches:
    """Buckets are known only through their slots, so one is freed when its last slot leaves it."""

    def __init__(self, model: Llama, limit: int) -> None:
        self.model, self.limit = model, limit
        self.slots: list[Slot] = []
        # CUDA has no fused kernel for one query under a mask, so there the heads that share keys act as its queries.
        # Metal has one, and folding would hide the sharing from its kernels for long contexts.
        self.folds = mx.cuda.is_available()

    def reserved(self, limit: int) -> int:
        room = max(BLOCK, 1 << (limit - 1).bit_length())
        return max(min(room, self.limit), limit)

    def open(self, expected: int, limit: int) -> Cache:
        self.slots.append(Slot(expected))
        return self.slots[-1]

    def close(self, cache: Cache) -> None:
        self.slots = [slot for slot in self.slots if slot is not cache]
        if isinstance(cache, Slot):
            cache.place, cache.prefix = None, []

    def occupants(self) -> dict[Bucket, dict[int, Slot]]:
        found: dict[Bucket, dict[int, Slot]] = {}
        for slot in self.slots:
            if slot.place:
                found.setdefault(slot.place[0], {})[slot.place[1]] = slot
        return found

    def attention(self, rows: Sequence[Row]) -> Attend:
        self._make_room(rows)
        return BucketedPass(rows, self.model, self.folds).attend

    def _make_room(self, rows: Sequence[Row]) -> None:
        moving: dict[int, list[Slot]] = {}
        for row in rows:
            assert isinstance(row.cache, Slot)
            needed = max(row.start + len(row.tokens), row.cache.expected)
            if row.cache.place is None or row.cache.place[0].room < needed:
                moving.setdefault(self.reserved(needed), []).append(row.cache)
        for room, newcomers in moving.items():
            self._move(room, newcomers)
        # Empty slots save a copy when the next row comes, but they count as memory, and attention runs over them.
        occupants = self.occupants()
        too_large = sum(bucket.capacity * bucket.room for bucket in occupants) > self.limit
        for bucket, slots in occupants.items():
            if len(slots) < bucket.capacity and (too_large or 2 * len(slots) <= bucket.capacity):
                self._rebuild(bucket.room, list(slots.values()))

    def _move(self, room: int, newcomers: list[Slot]) -> None:
        bucket, used = next((pair for pair in self.occupants().items() if pair[0].room == room), (None, {}))
        if bucket is None or len(used) + len(newcomers) > bucket.capacity:
            return self._rebuild(room, [*used.values(), *newcomers])
        empty = [index for index in range(bucket.capacity) if index not in used]
        for slot, index in zip(newcomers, empty):
            for (keys, values), contents in zip(bucket.layers, self._contents(slot, room)):
                keys[index], values[index] = contents
            slot.place, slot.prefix = (bucket, index), []
        return None

    def _rebuild(self, room: int, slots: list[Slot]) -> None:
        """A new bucket with just these slots."""
        by_layer = zip(*(self._contents(slot, room) for slot in slots))
        layers = [[mx.stack([both[half] for both in contents]) for half in (0, 1)] for contents in by_layer]
        bucket = Bucket(room, len(slots), layers)
        for index, slot in enumerate(slots):
            slot.place, slot.prefix = (bucket, index), []

    def _contents(self, slot: Slot, room: int) -> list[list[mx.array]]:
        """What a slot holds, then zeros: a NaN left by an earlier row would spoil attention even under the mask."""
        if slot.place:
            bucket, index = slot.place
            held = [[stored[index] for stored in both] for both in bucket.layers]
        else:
            nothing = mx.zeros((2, self.model.kv_heads, 0, self.model.head_dim), self.model.norm.dtype)
            held = [list(both) for both in slot.prefix or [nothing] * len(self.model.layers)]
        missing = room - held[0][0].shape[1]
        return [[mx.pad(part, [(0, 0), (0, missing), (0, 0)]) if missing else part for part in both] for both in held]


@dataclass
class PlacedRow:
    """A row of a pass, in its bucket."""

    slot: int
    positions: range
    tokens: range  # the indices of its tokens in the pass

    def cut(self, size: int) -> list["PlacedRow"]:
        parts = [slice(start, start + size) for start in range(0, len(self.tokens), size)]
        return [PlacedRow(self.slot, self.positions[part], self.tokens[part]) for part in parts]


class Selection:
    """Some rows of an array. If they are neighbours in order, as they mostly are, taking them launches nothing."""

    def __init__(self, indices: list[int]) -> None:
        in_order = indices == list(range(indices[0], indices[-1] + 1))
        self.key = slice(indices[0], indices[-1] + 1) if in_order else mx.array(indices, mx.int32)
        self.size = len(indices) if in_order else None

    def __call__(self, x: mx.array) -> mx.array:
        return x if x.shape[0] == self.size else x[self.key]


class Write:
    """Puts the new keys of all rows in a bucket with one scatter, and their values with another."""

    def __init__(self, bucket: Bucket, placed: list[PlacedRow], kv_heads: int) -> None:
        self.bucket = bucket
        self.select = Selection([token for each in placed for token in each.tokens])
        slots = mx.array([[each.slot] for each in placed for _ in each.tokens], mx.int32)
        positions = mx.array([[position] for each in placed for position in each.positions], mx.int32)
        self.where = tuple(mx.broadcast_arrays(slots, mx.array(list(range(kv_heads))), positions))  # [tokens, kv_heads]

    def __call__(self, layer: Layer, k: mx.array, v: mx.array) -> None:
        keys, values = self.bucket.layers[layer.index]
        keys[self.where], values[self.where] = self.select(k), self.select(v)


class Read:
    """One attention call, over neighbouring slots. Its queries form a grid of [slots, longest row]."""

    def __init__(self, bucket: Bucket, placed: list[PlacedRow], folds: bool) -> None:
        self.bucket, self.folds = bucket, folds
        by_slot = {each.slot: each for each in placed}
        self.slots = slice(min(by_slot), max(by_slot) + 1)
        self.width = max(len(each.tokens) for each in placed)
        self.tokens: list[int | None] = []  # for each cell of the grid; None where it only pads
        self.positions: list[list[int]] = []  # likewise, by slot
        for slot in range(self.slots.start, self.slots.stop):
            each = by_slot.get(slot, PlacedRow(slot, range(1), range(0)))
            self.tokens += [*each.tokens, *[None] * (self.width - len(each.tokens))]
            self.positions.append([*each.positions, *[each.positions[0]] * (self.width - len(each.positions))])
        self.select = Selection([token or 0 for token in self.tokens])
        # A lone row needs no mask at its exact length. But cuDNN builds a plan for each length, so decode's repeat.
        self.is_exact = len(placed) == 1 and not (folds and self.width <= SHARED_WIDTH)
        end = max(each.positions.stop for each in placed)
        self.end = end if self.is_exact else min(round_up(end, BLOCK), bucket.room)
        self.by_window: dict[int | None, tuple[Transform, mx.array | str | None]] = {}

    def _seen_through(self, window: int | None) -> tuple[Transform, mx.array | str | None]:
        """How to take from a layer's keys just those that the queries may see, and the mask over those."""
        count = min(self.end, window + self.width - 1) if window else self.end
        firsts = [min(first_visible(own[0], window), self.end - count) for own in self.positions]
        among_those = mx.array([[position - first for position in own] for own, first in zip(self.positions, firsts)])
        mask: mx.array | str | None = visible(among_those[:, None], count, window)  # [slots, 1, width, count]
        if self.is_exact and count <= (window or count):
            mask = "causal" if self.width > 1 else None
        slots = self.slots  # a function that held `self` would make a cycle, and keep the bucket alive
        if len(set(firsts)) == 1:
            return lambda stored: stored[slots, :, firsts[0] : firsts[0] + count], mask
        places = (mx.array(firsts)[:, None] + mx.arange(count))[:, None, :, None]  # [slots, 1, count, 1]
        return lambda stored: mx.take_along_axis(stored[slots], places, axis=2), mask

    def __call__(self, layer: Layer, q: mx.array) -> mx.array:
        """The mix for each cell of the grid: [cells, heads, head_dim]."""
        if layer.window not in self.by_window:
            self.by_window[layer.window] = self._seen_through(layer.window)
        take, mask = self.by_window[layer.window]
        (k, v), q = map(take, self.bucket.layers[layer.index]), self.select(q)
        _, heads, head_dim = q.shape
        if self.width == 1:
            grid = q.reshape(k.shape[0], k.shape[1] if self.folds else heads, -1, head_dim)
        else:
            grid = q.reshape(-1, self.width, heads, head_dim).swapaxes(1, 2)  # [slots, heads, width, head_dim]
        mixed = mx.fast.scaled_dot_product_attention(grid, k, v, scale=layer.scale, mask=mask)
        return (mixed if self.width == 1 else mixed.swapaxes(1, 2)).reshape(q.shape)


class BucketedPass:
    """The indices and masks of one pass, worked out once for all layers."""

    def __init__(self, rows: Sequence[Row], model: Llama, folds: bool) -> None:
        by_bucket: dict[Bucket, list[PlacedRow]] = {}
        count = 0
        for row in rows:
            assert isinstance(row.cache, Slot) and row.cache.place
            (bucket, slot), length = row.cache.place, len(row.tokens)
            each = PlacedRow(slot, range(row.start, row.start + length), range(count, count + length))
            by_bucket.setdefault(bucket, []).append(each)
            count += length
        self.writes = [Write(bucket, placed, model.kv_heads) for bucket, placed in by_bucket.items()]
        self.reads: list[Read] = []
        widest = min(max(MAX_GROUPED_QUERIES * model.kv_heads // model.heads, 1), FEW_QUERIES)
        for bucket, placed in by_bucket.items():
            if short := [each for each in placed if len(each.tokens) <= min(widest, SHARED_WIDTH)]:
                self.reads.append(Read(bucket, short, folds))
            for each in placed:
                if (length := len(each.tokens)) > min(widest, SHARED_WIDTH):
                    parts = each.cut(widest if length <= FEW_QUERIES else length)
                    self.reads += [Read(bucket, [part], folds) for part in parts]
        cell_of = {token: cell for cell, token in enumerate(token for read in self.reads for token in read.tokens)}
        self.in_order = Selection([cell_of[token] for token in range(count)])

    def attend(self, layer: Layer, q: mx.array, k: mx.array, v: mx.array) -> mx.array:
        for write in self.writes:
            write(layer, k, v)
        return self.in_order(mx.concatenate([read(layer, q) for read in self.reads]))
