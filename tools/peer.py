"""mlx-lm, with llguidance for masks: the peer that the other tools compare minigen with."""

import json
from pathlib import Path

import minigen  # noqa: F401 (first, so that both sides get the same BLAS)

# isort: split
import mlx.core as mx
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_model

from minigen.models import hub


def folder_of(model):
    return hub.locate(model, None)


def load(model, dtype):
    peer, _ = load_model(Path(folder_of(model)))
    peer.set_dtype(dtype)
    mx.eval(peer.parameters())
    return peer


class SchemaMask:
    """A logits processor. llguidance's own kernel for MLX needs Metal, so the bits are applied with `mx.where`."""

    def __init__(self, model, eos_ids):
        import llguidance

        text = (folder_of(model) / "tokenizer.json").read_text()
        self.tokenizer = llguidance.LLTokenizer(text, eos_token=max(eos_ids))

    def processor(self, schema):
        import llguidance.numpy
        import numpy

        grammar = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema))
        matcher = llguidance.LLMatcher(self.tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        bits = llguidance.numpy.allocate_token_bitmask(1, self.tokenizer.vocab_size)
        calls = 0

        def apply(tokens, logits):
            nonlocal calls
            if calls:
                matcher.consume_token(tokens[-1].item())
            calls += 1
            llguidance.numpy.fill_next_token_bitmask(matcher, bits, 0)
            allowed = numpy.unpackbits(bits.view(numpy.uint8), bitorder="little", count=logits.shape[-1])
            return mx.where(mx.array(allowed.view(bool)), logits, -mx.inf)

        return apply


def tokens(peer, prompt, max_tokens, eos_ids=(), **options):
    for token, _ in generate_step(mx.array(prompt), peer, max_tokens=max_tokens, **options):
        if token in eos_ids:
            return
        yield token
