"""`mine` is the file under test. `model` and `engine` are one tiny random model, as it and minigen load it."""

import os
from pathlib import Path

os.environ.setdefault("MLX_ENABLE_TF32", "0")  # or an M5 or CUDA would round products, and fail a right answer

import minigen  # before MLX, which then finds a fast BLAS

# isort: split
import mlx.core as mx
import pytest
import tiny
from demos import imported


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A function that is still to be written is no crash, and needs no traceback."""
    report = yield
    if call.excinfo and call.excinfo.errisinstance(NotImplementedError):
        report.longrepr = f"Next, in course/starter.py: {call.excinfo.value}"
    return report


def pytest_addoption(parser):
    parser.addoption("--solution", action="store_true", help="test solution.py, and not starter.py")
    parser.addoption("--file", help="test this file, and not starter.py")


@pytest.fixture(scope="session")
def mine(request):
    name = "solution.py" if request.config.getoption("--solution") else "starter.py"
    return imported(request.config.getoption("--file") or Path(__file__).parent / name)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """It has 2 layers, 4 heads and 2 kv_heads. Its end token is 1, and it has logits for 3 ids that are no token."""
    tokenizer = tiny.tokenizer_json(added={"<tool>": False}, more=["ha", "hah", "aha", "a" * 9])
    size = len(tokenizer["model"]["vocab"]) + 3
    return tiny.write_model(tmp_path_factory.mktemp("model"), tokenizer, vocab_size=size, rope_theta=500.0)


@pytest.fixture(scope="session")
def model(mine, folder):
    return mine.load(folder)


@pytest.fixture(scope="session")
def engine(folder):
    with minigen.load(folder, dtype="float32") as engine:
        yield engine


@pytest.fixture
def noise():
    return lambda *shape: mx.random.normal(shape, key=mx.random.key(sum(shape)))


@pytest.fixture
def same():
    def check(yours, expected, what, hint):
        __tracebackhide__ = True
        if not isinstance(yours, mx.array) or yours.shape != expected.shape:
            found = f"has the shape {yours.shape}" if isinstance(yours, mx.array) else f"is a {type(yours).__name__}"
            pytest.fail(
                f"{what} should be an array of shape {expected.shape}, but {found}.\nHint: {hint}", pytrace=False
            )
        is_close = mx.isclose(yours.astype(mx.float32), expected.astype(mx.float32), rtol=1e-3, atol=1e-3).flatten()
        if not is_close.all():
            at = mx.argmin(is_close).item()
            place = [each.item() for each in _place(at, expected.shape)]
            values = f"{yours.flatten()[at].item():.4g}, and should be {expected.flatten()[at].item():.4g}"
            pytest.fail(f"{what} differs first at {place}, where it is {values}.\nHint: {hint}", pytrace=False)

    return check


def _place(index, shape):
    return [grid.flatten()[index] for grid in mx.meshgrid(*map(mx.arange, shape), indexing="ij")]
