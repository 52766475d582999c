import collections
import gc
import itertools
import math
import os

os.environ.setdefault("MLX_ENABLE_TF32", "0")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # on tiny models, more would only spin

import minigen

# isort: split
import pytest
import tiny

from minigen.engine import slow

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUICK_SHARE = 0.2  # of a property test's seeds


def pytest_collection_modifyitems(config, items):
    """Unless MINIGEN_ALL_TESTS is set, as in .ci/run, leave out the heavy tests and most of the seeds."""
    seeds = collections.defaultdict(set)
    for item in items:
        seeds[item.function].add(seed_of(item))

    def is_heavy(item):
        return item.get_closest_marker("heavy") or seed_of(item) >= QUICK_SHARE * len(seeds[item.function])

    if not os.environ.get("MINIGEN_ALL_TESTS"):
        config.hook.pytest_deselected(items=list(filter(is_heavy, items)))
        items[:] = itertools.filterfalse(is_heavy, items)


def seed_of(item):
    return item.callspec.params.get("seed", 0) if hasattr(item, "callspec") else 0


def pytest_collection_finish():
    """The cycle collector would otherwise take an eighth of the time, mostly to walk the libraries' own objects."""
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("byte-level"))


@pytest.fixture(scope="session")
def piece_folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("sentencepiece"), tiny.tokenizer_json("sentencepiece"))


@pytest.fixture(scope="session")
def vocabulary(folder):
    return minigen.Vocabulary.from_file(folder / "tokenizer.json", eos_ids=[1])


@pytest.fixture
def engine(folder):
    return minigen.load(folder)


@pytest.fixture(scope="session")
def smollm():
    return minigen.load(SMOLLM, dtype="float32")


@pytest.fixture(autouse=True)
def no_clock(monkeypatch):
    """Which passes run depends on when a mask counts as slow. So none does, unless a test sets this again."""
    monkeypatch.setattr(slow, "SECONDS_IN_STEP", math.inf)


@pytest.fixture(autouse=True)
def no_fallback(request, caplog):
    """A shared pass that raises is rerun row by row, which would hide the fault from every other assertion."""
    yield
    fallbacks = [record.message for record in caplog.get_records("call") if "runs alone" in record.getMessage()]
    assert not fallbacks or "expects_fallback" in request.fixturenames, fallbacks


@pytest.fixture
def expects_fallback():
    pass
