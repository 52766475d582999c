"""What a device brings to the core: its forward pass, its caches, its sampler and its prices."""

import math
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import mlx.core as mx

from minigen import device
from minigen.core.cache import KVCache, Row, round_up
from minigen.core.llama import Attend, Llama, Transform
from minigen.core.sampler import Draw, sample
from minigen.errors import ModelError
from minigen.models import cpu, shelves, shortlist
from minigen.models.weights import Matrix

# The time of a 4-bit product by its rows, against one row, on an M3 Max (from MLX's issue 3863; odd rows filled in).
METAL_COSTS = [1.0, 1.0, 1.15, 1.3, 1.65, 2.0, 2.25, 2.5, 3.2, 3.9]
METAL_TILE = 32


class Caches(Protocol):
    """The KV caches of a batch. A quantized cache would be another of these."""

    def reserved(self, limit: int) -> int:
        """The room, in tokens, that a cache of up to `limit` tokens may come to take."""

    def open(self, expected: int, limit: int) -> KVCache: ...

    def attention(self, rows: Sequence[Row]) -> Attend: ...

    def written(self, rows: Sequence[Row]) -> list[mx.array]:
        """The arrays that a pass over these rows has changed."""

    def close(self, cache: KVCache) -> None: ...


class Kernels(NamedTuple):
    llama: type[Llama]
    tuned: Callable[[Matrix], Transform]
    caches: Callable[[Llama, mx.Dtype, int], Caches]  # given the most tokens that they may hold together
    sample: Callable[[mx.array, Sequence[Draw]], mx.array]
    step_tokens: int  # of prompts in one step: enough to keep the device busy, few enough that streams keep moving
    runs_ahead: bool  # on the CPU, the host and the device would only compete
    draft_cost: Callable[[int, int], float]  # what adding to a step of this many rows multiplies its time by
    max_draft: int
    min_chance: float  # that a drafted token is kept, below which it is not even priced


def _gpu_draft_cost(rows: int, added: int) -> float:
    """Within a tile, rows beyond the first few are free. Another tile would double the step, so none is begun."""
    if rows + added > round_up(rows, METAL_TILE):
        return math.inf
    before, after = (METAL_COSTS[min(count, len(METAL_COSTS)) - 1] for count in (rows, rows + added))
    return after / before


CPU = Kernels(
    llama=cpu.CpuLlama,
    tuned=cpu.tuned,
    caches=lambda *_: cpu.RowCaches(),
    sample=shortlist.sample,
    step_tokens=256,
    runs_ahead=False,
    draft_cost=cpu.draft_cost,
    max_draft=15,
    min_chance=0.12,
)
# The core's forward pass is already the GPU's. `mx.compile` would save two launches a layer in SwiGLU, but a thread
# that has used it aborts the process if it is still alive at exit, and any caller's thread may run a step.
GPU = Kernels(
    llama=Llama,
    tuned=lambda matrix: matrix,
    caches=shelves.Shelves,
    sample=sample,
    step_tokens=1024,
    runs_ahead=True,
    draft_cost=_gpu_draft_cost,
    max_draft=shelves.SHORT_ROW - 1,
    min_chance=0.5,
)


def chosen() -> Kernels:
    """The device's own, unless MINIGEN_KERNELS says otherwise. Both sets run on any back end."""
    name = os.environ.get("MINIGEN_KERNELS") or ("cpu" if device.on_cpu() else "gpu")
    if name not in ("cpu", "gpu"):
        raise ModelError(f"MINIGEN_KERNELS must be cpu or gpu, not {name!r}")
    return CPU if name == "cpu" else GPU
