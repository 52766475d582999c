"""The keys and values of one request. They grow in blocks and are written in place, so a step copies nothing."""

import mlx.core as mx

BLOCK = 256


class KVCache:
    """The cache does not track how much of it is valid. Its owner does, so rewinding is just writing again."""

    def __init__(self, expected: int, limit: int) -> None:
        self.expected, self.limit = expected, limit  # tokens: room is made for the first at once, never past the second
        self.layers: dict[int, mx.array] = {}  # keys above values: [2, kv_heads, room, head_dim]

    @property
    def nbytes(self) -> int:
        return sum(stored.nbytes for stored in self.layers.values())

    def write(self, layer: int, start: int, new: mx.array) -> tuple[mx.array, mx.array]:
        """Store keys and values from position `start` on. Returns all keys, and all values, up to there."""
        _, heads, length, head_dim = new.shape
        end = start + length
        stored = self.layers[layer] if layer in self.layers else new[:, :, :0]
        if stored.shape[2] < end:
            room = min(-(-max(end, self.expected) // BLOCK) * BLOCK, self.limit)
            blank = mx.zeros((2, heads, room - start, head_dim), new.dtype)
            stored = self.layers[layer] = mx.concatenate([stored[:, :, :start], blank], axis=2)
        stored[:, :, start:end] = new
        return stored[:1, :, :end], stored[1:, :, :end]

    def start_from(self, source: "KVCache", length: int) -> None:
        """Take over another cache's first tokens. They have no room after them, so the first write copies them."""
        self.layers = {layer: stored[:, :, :length] for layer, stored in source.layers.items()}

    def shrink(self, length: int) -> None:
        for layer, stored in self.layers.items():
            self.layers[layer] = mx.contiguous(stored[:, :, :length])
            mx.eval(self.layers[layer])  # frees the larger buffers layer by layer
