"""Each case runs in a process of its own, since a BLAS is loaded once."""

import ctypes.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from minigen.models import cpu

HAS_AVX2 = sys.platform == "linux" and " avx2 " in Path("/proc/cpuinfo").read_text()
needs_blis = pytest.mark.skipif(not (HAS_AVX2 and ctypes.util.find_library("blis")), reason="there is no BLIS")
REPORT = """
import ctypes, json, sys
{first}
import minigen
engine, library = minigen.load(sys.argv[1], dtype="float32"), minigen.blas.preload()
logits = [engine.logits(range(5, 5 + rows))[-1].tolist() for rows in (4, 40)]
report = dict(advice=library.advice, streams=library.wants_halves, logits=sum(logits, []))
if hasattr(blis := ctypes.CDLL(None), "bli_arch_string"):
    blis.bli_arch_string.restype = ctypes.c_char_p
    report.update(kernels=blis.bli_arch_string(blis.bli_arch_query_id()).decode())
    report.update(threads=blis.bli_thread_get_num_threads())
print(json.dumps(report))
"""
WITHOUT_BLIS = (
    "load = ctypes.CDLL; ctypes.CDLL = lambda name, *more: load(name and name.replace('blis', 'none'), *more)"
)


def report(folder, first="", **settings):
    variables = {name: value for name, value in os.environ.items() if "NUM_THREADS" not in name}
    variables |= {"OPENBLAS_CORETYPE": "Haswell"} | settings  # which makes any CPU count as one with AVX2 alone
    return json.loads(
        subprocess.check_output([sys.executable, "-c", REPORT.format(first=first), folder], env=variables)
    )


@needs_blis
def test_blis_gets_its_fast_kernels_and_all_cores_and_gives_the_same_logits(folder):
    found, without = report(folder), report(folder, WITHOUT_BLIS)
    assert (found["kernels"], found["advice"]) == ("haswell", None)
    cores = len(os.sched_getaffinity(0))
    assert (found["threads"], found["streams"]) == ((1, True) if cores <= 2 else (min(cores, 8), False))
    assert "kernels" not in without and "apt install libblis4-openmp" in without["advice"]
    assert found["logits"] == pytest.approx(without["logits"], abs=1e-4)


@needs_blis
@pytest.mark.parametrize("name", ["BLIS_NUM_THREADS", "OMP_NUM_THREADS"])
def test_the_users_count_of_threads_stands(folder, name):
    assert report(folder, **{name: "3"})["threads"] == 3


def test_a_short_draft_never_pays_for_quantized_weights():
    for added in range(1, cpu.UNPACK_ROWS - 1):
        assert cpu.draft_cost(1, added, is_quantized=True) >= 1 + added > cpu.draft_cost(1, added, is_quantized=False)
