"""On Linux, put one of the system's fast BLAS libraries ahead of the slow one in MLX's wheel. It must be loaded first.

Decoding multiplies a few rows by large matrices. OpenBLAS has kernels for that only with AVX-512, and otherwise copies
the weights for every product. So on a CPU with just AVX2, BLIS is preferred.
"""

import contextlib
import ctypes
import functools
import os
import sys
from typing import NamedTuple

AVX512_KERNELS = ("SkylakeX", "Cooperlake", "SapphireRapids")  # OpenBLAS's names
THREAD_VARIABLES = ("BLIS_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
MAX_THREADS = 8  # BLIS uses all that it is given, however small the product


class Blas(NamedTuple):
    """`models/cpu.py` can keep two cores busy by itself. On so few, that beats a library's own threads."""

    wants_blocks: bool = False  # for a product of few rows
    wants_halves: bool = False  # for a product of many rows too, as the library runs on one thread
    advice: str | None = None  # for the user, if something faster can be had


@functools.cache
def preload() -> Blas:
    if sys.platform != "linux" or os.environ.get("MINIGEN_OPENBLAS") == "0":
        return Blas()
    if "mlx.core" in sys.modules:
        return Blas(advice="MLX was imported before minigen, so it may use a slow BLAS")
    with open("/proc/cpuinfo") as cpu:
        features = set(cpu.read(8192).split())
    if features >= {"avx512f", "avx512vl", "avx512bw", "avx512dq"}:
        # An OpenBLAS that is older than the CPU falls back to kernels without AVX, which are three times slower.
        os.environ.setdefault("OPENBLAS_CORETYPE", AVX512_KERNELS[0])
    has_avx512 = os.environ.get("OPENBLAS_CORETYPE") in AVX512_KERNELS
    cores, advice = len(os.sched_getaffinity(0)), None
    if features >= {"avx2", "fma"} and not has_avx512:
        with contextlib.suppress(OSError, ValueError):
            return _load_blis(cores)
        advice = "this CPU is faster with BLIS (apt install libblis4-openmp)"
    try:
        ctypes.CDLL("libopenblas.so.0", ctypes.RTLD_GLOBAL)
    except OSError:
        advice = advice or "OpenBLAS was not found; with it the CPU is many times faster (apt install libopenblas0)"
    return Blas(has_avx512 and cores <= 2, advice=advice)


def _load_blis(cores: int) -> Blas:
    """Left to itself, BLIS uses one thread, and slow generic kernels on any CPU that is newer than it."""
    blis = ctypes.CDLL("libblis.so.4")
    blis.bli_arch_string.restype = ctypes.c_char_p
    names = [blis.bli_arch_string(number) for number in range(8)]  # their numbers differ between versions
    os.environ.setdefault("BLIS_ARCH_TYPE", str(names.index(b"haswell")))  # its AVX2 kernels
    asked = next(filter(None, map(os.environ.get, THREAD_VARIABLES)), None)
    uses_streams = cores <= 2 and not asked
    blis.bli_init()
    if blis.bli_arch_string(blis.bli_arch_query_id()) == b"generic" or not blis.bli_info_get_enable_openmp():
        raise OSError("this BLIS would be slow")
    blis.bli_thread_set_num_threads(1 if uses_streams else int(asked or min(cores, MAX_THREADS)))
    ctypes.CDLL("libblis.so.4", ctypes.RTLD_GLOBAL)
    return Blas(uses_streams, uses_streams)
