"""What a device brings to the core: its forms of a few operations, its caches, its sampler and its prices."""

import math
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import mlx.core as mx

from minigen.core import llama, sampler
from minigen.core.cache import Cache, Row, round_up
from minigen.core.errors import ModelError
from minigen.core.llama import Attend, Llama, Rope, Transform
from minigen.core.sampler import SamplerInput
from minigen.models import buckets, cpu, device, experts, top_k
from minigen.models.config import Config
from minigen.models.experts import Experts
from minigen.models.weights import Matrix

# The time of a 4-bit product by its rows, from MLX's issues 3863 and 4265. Rows that were not measured are filled in.
METAL_COSTS = {
    "M3 Max": [1.0, 1.0, 1.15, 1.3, 1.65, 2.0, 2.25, 2.5, 3.2, 3.9],
    "M1 and M2": [1.0, 1.3, 1.6, 1.9, 2.4, 2.9, 3.4, 3.9, 4.4, 4.9],
    "M3 Ultra": [1.0, 1.83, 2.55, 3.26, 3.95, 4.6, 5.28, 6.12, 6.2, 6.3],
}
METAL_TILE = 32


class Caches(Protocol):
    """The KV caches of a batch. A quantized cache would be another of these."""

    def reserved(self, limit: int) -> int:
        """The room, in tokens, that a cache of up to `limit` tokens may come to take."""

    def open(self, expected: int, limit: int) -> Cache: ...

    def attention(self, rows: Sequence[Row]) -> Attend: ...

    def close(self, cache: Cache) -> None: ...


class Backend(NamedTuple):
    rope: Callable[[mx.array, bool], Rope]
    swiglu: Transform
    tuned: Callable[[Matrix], Transform]
    experts: Callable[[Matrix, Matrix], Experts]
    caches: Callable[[Llama, int], Caches]  # given the most tokens that they may hold together
    sample: Callable[[mx.array, Sequence[SamplerInput]], mx.array]
    max_prefill_tokens: int  # in one step: enough to keep the device busy, few enough that streams keep moving
    overlaps: bool  # on the CPU, the host and the device would only compete
    draft_cost: Callable[..., float]  # what adding to a step of this many rows multiplies its time by
    max_draft: int
    min_chance: float  # that a drafted token is kept, below which it is not even priced

    def priced_for(self, config: Config) -> "Backend":
        def cost(rows: int, added: int) -> float:
            factor = self.draft_cost(rows, added, bool(config.quantization))
            if routing := config.routing:  # with experts, an added row also brings more weights to read
                factor *= routing.experts_read(rows + added) / routing.experts_read(rows)
            return factor

        return self._replace(draft_cost=cost)


def _gpu_draft_cost(rows: int, added: int, is_quantized: bool = True) -> float:
    """The price on the chip where it is highest. Timing it instead would let an answer vary from run to run.

    Within a tile, rows beyond the first ten are free. Another tile would double the step, so none is begun.
    """
    if rows + added > round_up(rows, METAL_TILE):
        return math.inf
    before, after = min(rows, 10) - 1, min(rows + added, 10) - 1
    return max(costs[after] / costs[before] for costs in METAL_COSTS.values())


CPU = Backend(
    rope=cpu.rope,
    swiglu=cpu.swiglu,
    tuned=cpu.tuned,
    experts=cpu.experts,
    caches=lambda *_: cpu.RowCaches(),
    sample=top_k.sample,
    max_prefill_tokens=384,
    overlaps=False,
    draft_cost=cpu.draft_cost,
    max_draft=15,
    min_chance=0.12,
)
# The core's own forms are the GPU's. `mx.compile` would save two launches a layer in SwiGLU, but a thread
# that has used it aborts the process if it is still alive at exit, and no GPU has shown the gain.
GPU = Backend(
    rope=llama.rope,
    swiglu=llama.swiglu,
    tuned=lambda matrix: matrix,
    experts=experts.gathered,
    caches=buckets.BucketedCaches,
    sample=sampler.sample,
    max_prefill_tokens=1024,
    overlaps=True,
    draft_cost=_gpu_draft_cost,
    max_draft=3,
    min_chance=0.5,
)


def chosen() -> Backend:
    """The device's own, unless MINIGEN_KERNELS says otherwise. Either runs on any device."""
    name = os.environ.get("MINIGEN_KERNELS") or ("cpu" if device.on_cpu() else "gpu")
    if name not in ("cpu", "gpu"):
        raise ModelError(f"MINIGEN_KERNELS must be cpu or gpu, not {name!r}")
    return CPU if name == "cpu" else GPU
