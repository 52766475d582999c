"""The engines that minigen is compared with: mlx-lm with llguidance for masks, and llama.cpp's server."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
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


# llama.cpp, with the same weights, token ids and threads as minigen

HOW_TO_GET = """This needs llama.cpp's server on the PATH, and the gguf package:
    micromamba create -p ./llama -c conda-forge llama.cpp && export PATH=$PATH:$PWD/llama/bin
    pip install gguf"""
NAMES = {"self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v"}
NAMES |= {"self_attn.o_proj": "attn_output", "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
NAMES |= {"mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down"}
NAMES |= {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}


def write_gguf(folder, path):
    """A plain Llama with SmolLM2's kind of tokenizer, in float32."""
    try:
        import gguf
        import numpy
    except ImportError:
        sys.exit(HOW_TO_GET)
    config, tokenizer = (json.loads((folder / name).read_text()) for name in ("config.json", "tokenizer.json"))
    if config["model_type"] != "llama" or config.get("rope_scaling") or config.get("quantization"):
        sys.exit("The rows beside llama.cpp need a plain Llama that is not quantized, such as SmolLM2.")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    special = {entry["content"] for entry in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in tokens])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_eos_token_id(config["eos_token_id"])
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    for file in folder.glob("*.safetensors"):
        for name, weight in mx.load(str(file)).items():
            if "q_proj" in name or "k_proj" in name:  # its rope pairs neighbours, not one dimension from each half
                weight = weight.reshape(-1, 2, half, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
            name = name.replace("model.layers.", "blk.")
            name = next(name.replace(ours, theirs) for ours, theirs in NAMES.items() if ours in name)
            writer.add_tensor(name, numpy.array(weight.astype(mx.float32)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextlib.contextmanager
def llama_server(path, *options):
    """Gives a function from the fields of a greedy completion to its reply."""
    if not shutil.which("llama-server"):
        sys.exit(HOW_TO_GET)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["llama-server", "-m", path, "--port", port, "-t", os.cpu_count(), "-np", 8, "-c", 8 * 2048, *options]
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(**fields):
        body = json.dumps({"temperature": 0, "cache_prompt": False, "return_tokens": True} | fields).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{port}/completion", body)
        with opener.open(request) as reply:
            return json.load(reply)

    try:
        while not _is_ready(complete):
            if process.poll() is not None:
                sys.exit(f"llama-server ended with status {process.returncode}: {' '.join(process.args)}")
            time.sleep(0.2)
        yield complete
    finally:
        process.kill()
        process.wait()


def _is_ready(complete):
    try:
        return complete(prompt=[1], n_predict=2)
    except OSError:
        return False
