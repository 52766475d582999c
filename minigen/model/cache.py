"""The keys and values of one request. They grow in blocks and are written in place, so a step copies nothing."""

import mlx.core as mx

BLOCK = 256


class KVCache:
    """The cache does not track how much of it is valid. Its owner does, so rewinding is just writing again."""

    def __init__(self, expected: int, limit: int) -> None:
        self.expected, self.limit = expected, limit  # tokens: room is made for the first at once, never past the second
        self.layers: dict[int, list[mx.array]] = {}  # keys and values, each [1, kv_heads, room, head_dim]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for pair in self.layers.values() for array in pair)

    def write(self, layer: int, start: int, keys: mx.array, values: mx.array) -> list[mx.array]:
        """Store keys and values from position `start` on, and return all of them up to there."""
        end = start + keys.shape[2]
        pair = self.layers.get(layer) or [keys[:, :, :0], values[:, :, :0]]
        if pair[0].shape[2] < end:
            room = min(-(-max(end, self.expected) // BLOCK) * BLOCK, self.limit)
            blank = mx.zeros((1, keys.shape[1], room - start, keys.shape[3]), keys.dtype)
            pair = self.layers[layer] = [mx.concatenate([old[:, :, :start], blank], axis=2) for old in pair]
        pair[0][:, :, start:end] = keys
        pair[1][:, :, start:end] = values
        return [array[:, :, :end] for array in pair]

    def start_from(self, source: "KVCache", length: int) -> None:
        """Take over another cache's first tokens. They have no room after them, so the first write copies them."""
        self.layers = {layer: [array[:, :, :length] for array in pair] for layer, pair in source.layers.items()}

    def shrink(self, length: int) -> None:
        for pair in self.layers.values():
            pair[:] = [mx.contiguous(array[:, :, :length]) for array in pair]
            mx.eval(pair)  # frees the larger buffers layer by layer
