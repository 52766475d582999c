"""Every choice that depends on the device. The rest of minigen is one code path for Metal, CUDA and the CPU.

MLX is imported inside the functions, because OpenBLAS takes effect only if it is loaded first.
"""

import ctypes
import functools
import os
import sys

BUFFER_CACHE_BYTES = 1 << 30


@functools.cache
def preload_openblas() -> str | None:
    """Put the system's OpenBLAS ahead of the reference BLAS in MLX's Linux wheel, or say why that was not done."""
    if sys.platform != "linux" or os.environ.get("MINIGEN_OPENBLAS") == "0":
        return None
    mlx_came_first = "mlx.core" in sys.modules
    try:
        ctypes.CDLL("libopenblas.so.0", ctypes.RTLD_GLOBAL)
    except OSError:
        return "OpenBLAS was not found; with it the CPU is many times faster (apt install libopenblas0)"
    return "MLX was imported before minigen, so it may not use OpenBLAS" if mlx_came_first else None


def on_cpu() -> bool:
    import mlx.core as mx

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


def memory_bytes() -> int:
    import mlx.core as mx

    info = mx.device_info()
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return int(info.get("max_recommended_working_set_size") or info.get("total_memory") or physical)


def tune_memory() -> None:
    """On Metal, keep the weights resident, and stop freed buffers from piling up to most of the RAM."""
    import mlx.core as mx

    if mx.metal.is_available() and not on_cpu():
        mx.set_wired_limit(int(mx.device_info()["max_recommended_working_set_size"]))
        mx.set_cache_limit(BUFFER_CACHE_BYTES)
