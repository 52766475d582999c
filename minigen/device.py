"""Which device MLX runs on, and its memory."""

import os

import mlx.core as mx

BUFFER_CACHE_BYTES = 1 << 30


def on_cpu() -> bool:
    return mx.default_device().type == mx.cpu


def default_dtype() -> str | None:
    """Only float32 reaches BLAS on the CPU. None keeps the checkpoint's own type, which suits a GPU."""
    return "float32" if on_cpu() else None


def memory_bytes() -> int:
    info = mx.device_info()
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return int(info.get("max_recommended_working_set_size") or info.get("total_memory") or physical)


def tune_memory() -> None:
    """On Metal, keep the weights resident, and stop freed buffers from piling up to most of the RAM."""
    if mx.metal.is_available() and not on_cpu():
        mx.set_wired_limit(int(mx.device_info()["max_recommended_working_set_size"]))
        mx.set_cache_limit(BUFFER_CACHE_BYTES)
