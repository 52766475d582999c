"""Every choice that depends on the device. The rest of minigen is one code path for Metal, CUDA and the CPU.

The CPU's choices were measured with OpenBLAS. A GPU gets MLX's ordinary operations.
"""

import math
import os

import mlx.core as mx

from minigen import blas

BUFFER_CACHE_BYTES = 1 << 30
BLAS_TILE = 16


def on_cpu() -> bool:
    return mx.default_device().type == mx.cpu


def default_dtype() -> str | None:
    """Only float32 reaches BLAS on the CPU. None keeps the checkpoint's own type, which suits a GPU."""
    return "float32" if on_cpu() else None


def step_tokens() -> int:
    """How many prompt tokens one step takes: enough to keep the device busy, few enough that streams keep moving."""
    return 256 if on_cpu() else 1024


def dequantizes(rows: int) -> bool:
    """Whether unpacking a quantized matrix and using BLAS beats `quantized_matmul`."""
    return rows >= 8 and on_cpu()


def arranged(weight: mx.array) -> mx.array:
    """The same matrix, laid out in memory the way that it multiplies fastest."""
    if blas.has_avx2_kernels() and on_cpu():
        weight = mx.contiguous(weight.T).T
        mx.eval(weight)  # frees the original
    return weight


def matmul(x: mx.array, matrix: mx.array) -> mx.array:
    """The AVX2 kernels take longer over part of a tile of rows than over a whole one."""
    rows = x.shape[0]
    if BLAS_TILE // 4 < rows < BLAS_TILE and blas.has_avx2_kernels() and on_cpu():
        return (mx.pad(x, [(0, BLAS_TILE - rows), (0, 0)]) @ matrix)[:rows]
    return x @ matrix


def submit_early(x: mx.array) -> None:
    """Let a GPU start while Python builds the rest of the graph. On the CPU the two would only compete."""
    if not on_cpu():
        mx.async_eval(x)


def exp(x: mx.array) -> mx.array:
    """MLX's CPU `power` takes less than half the time of its `exp`, and a third of that of its `sigmoid`."""
    return mx.power(math.e, x) if on_cpu() and x.dtype == mx.float32 else mx.exp(x)


def silu(x: mx.array) -> mx.array:
    return x / (1 + exp(-x)) if on_cpu() else x * mx.sigmoid(x)


def memory_bytes() -> int:
    info = mx.device_info()
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return int(info.get("max_recommended_working_set_size") or info.get("total_memory") or physical)


def tune_memory() -> None:
    """On Metal, keep the weights resident, and stop freed buffers from piling up to most of the RAM."""
    if mx.metal.is_available() and not on_cpu():
        mx.set_wired_limit(int(mx.device_info()["max_recommended_working_set_size"]))
        mx.set_cache_limit(BUFFER_CACHE_BYTES)
