"""From a model's name to an engine."""

import os

import mlx.core as mx

from minigen.api.engine import Engine
from minigen.chat.tokenizer import Tokenizer
from minigen.core.errors import ModelError, RequestError
from minigen.engine.overlap import OverlapScheduler
from minigen.engine.prefixes import PrefixCache
from minigen.engine.prompts import Prompter
from minigen.engine.request import check_number
from minigen.engine.scheduler import Limits, Scheduler
from minigen.engine.thread import hand_on, take_stream
from minigen.models import backends, device, hub
from minigen.models.config import read_config
from minigen.models.families import Builder
from minigen.models.weights import DTYPES, Checkpoint


def load(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dtype: str | None = None,
    max_batch: int = 16,
    drafting: bool = True,
    prefix_cache_bytes: int | None = None,
    kv_cache_bytes: int | None = None,
) -> Engine:
    """Load a model from a Hub id or a folder. docs/python.md describes each option."""
    if dtype is not None and not (isinstance(dtype, str) and dtype in DTYPES):
        raise ModelError(f"dtype must be one of the strings {', '.join(DTYPES)}, not {dtype!r}")
    if not isinstance(drafting, bool):
        raise RequestError(f"drafting must be true or false, not {drafting!r:.40}")
    check_number("max_batch", max_batch, int, 1, 2**63)
    check_number("prefix_cache_bytes", prefix_cache_bytes or 0, float, 0, 2**63)
    check_number("kv_cache_bytes", 1 if kv_cache_bytes is None else kv_cache_bytes, float, 1, 2**63)
    backend = backends.chosen()

    folder = hub.locate(model, revision, check=lambda folder: read_config(folder, dtype))
    config = read_config(folder, dtype)
    tokenizer = Tokenizer(folder, config.vocab_size, config.context)
    backend = backend.priced_for(config)
    stream = take_stream()
    try:
        with mx.stream(stream):  # on the caller's thread, so that Ctrl-C can end it
            checkpoint = Checkpoint(folder, config.quantization, dtype or device.default_dtype())
            if config.is_gemma and checkpoint.dtype == mx.float16:  # its activations pass 65,504
                checkpoint.dtype = mx.bfloat16
            llama = Builder(config, checkpoint, backend).model()
    except BaseException:
        hand_on(stream)
        raise
    device.tune_memory(checkpoint.loaded_bytes)

    free = max(device.memory_bytes() - checkpoint.loaded_bytes, device.memory_bytes() // 8)
    kv_bytes = free // 2 if kv_cache_bytes is None else int(kv_cache_bytes)
    prefix_bytes = min(free // 4, 4 << 30) if prefix_cache_bytes is None else int(prefix_cache_bytes)
    token_bytes = 2 * len(llama.layers) * config.kv_heads * config.head_dim * checkpoint.dtype.size
    kind = OverlapScheduler if backend.overlaps else Scheduler
    limits = Limits(max_batch, kv_bytes // token_bytes, drafting)
    batch = kind(llama, backend, limits, PrefixCache(prefix_bytes, token_bytes))
    return Engine(batch, stream, config, Prompter(tokenizer))
