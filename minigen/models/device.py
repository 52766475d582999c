"""Which device MLX runs on, and its memory."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx

BUFFER_CACHE_BYTES = 1 << 30
OWN_GROUPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def on_cpu() -> bool:
    return mx.default_device().type == mx.cpu


def default_dtype() -> str | None:
    """Only float32 reaches BLAS on the CPU. None keeps the checkpoint's own type, which suits a GPU."""
    return "float32" if on_cpu() else None


def memory_bytes() -> int:
    if on_cpu():
        return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_container_limits()])
    info = mx.device_info()
    return int(info.get("max_recommended_working_set_size") or info["total_memory"])


def _container_limits() -> Iterator[int]:
    """On Linux, the limits of this process's control group and of those above it, in version 2 or 1 of the files."""
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else ():
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for folder in [group, *group.parents]:
            for path in (GROUPS / folder / "memory.max", GROUPS / "memory" / folder / "memory.limit_in_bytes"):
                with contextlib.suppress(OSError, ValueError):  # it says "max" if there is no limit
                    yield int(path.read_text())


def tune_memory(weight_bytes: int) -> None:
    """On Metal, keep the weights resident, and stop freed buffers from piling up to most of the RAM.

    Wiring all that Metal allows has been tied to a kernel panic (MLX's issue 3186), so no more is wired than is needed.
    """
    if not mx.metal.is_available() or on_cpu():
        return
    mx.set_cache_limit(BUFFER_CACHE_BYTES)
    if os.environ.get("MINIGEN_WIRED") != "0":
        mx.clear_cache()  # freed buffers count toward the limit, so those of loading go, and later ones get room
        in_use = max(weight_bytes, mx.get_active_memory())  # with any model loaded earlier
        needed = min(in_use + BUFFER_CACHE_BYTES, memory_bytes())
        if (before := mx.set_wired_limit(needed)) > needed:  # the app's own setting
            mx.set_wired_limit(before)


def give_back_memory() -> None:
    """Freed memory stays with the process until MLX's cache of buffers, and glibc, are told to let go of it.

    MLX's buffers for the CPU are at most 32 MiB, and stay. To free them it would start more threads.
    """
    if not on_cpu():
        mx.clear_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
