"""The forward pass against mlx-lm's, in float32."""

import json

import mlx.core as mx
import pytest
import tiny

import minigen
from minigen.model.cache import KVCache
from minigen.model.llama import Row
from tests.conftest import SMOLLM

pytest.importorskip("mlx_lm")
import parity  # noqa: E402
import peer  # noqa: E402

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3["original_max_position_embeddings"] = 64
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
FOUR_BITS = {"group_size": 32, "bits": 4}
PER_LAYER = {"model.layers.0.mlp.down_proj": {"group_size": 64, "bits": 6}, "model.layers.1.self_attn.q_proj": False}
SHAPES = {
    "grouped": {},
    "ungrouped": {"num_key_value_heads": 4},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "head_dim": {"head_dim": 32},
    "interleaved": {"rope_traditional": True},
    "linear": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama3": {"rope_scaling": LLAMA3},
    "yarn": {"rope_scaling": YARN},
    "yarn-tuned": {"rope_scaling": YARN | {"beta_fast": 4, "mscale": 0.7, "mscale_all_dim": 0.3}},
    "mistral": {"model_type": "mistral"},
    "windows": {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
    "sharded": {"shards": 3},
    "bfloat16": {"dtype": mx.bfloat16},
    "4-bit": {"quantization": FOUR_BITS},
    "4-bit-tied": {"quantization": FOUR_BITS, "tie_word_embeddings": True},
    "per-layer": {"quantization": FOUR_BITS | PER_LAYER},
    "mxfp4": {"quantization": FOUR_BITS | {"mode": "mxfp4"}},
}
PROMPT = [2 + n * n % 250 for n in range(300)]


@pytest.mark.parametrize("shape", SHAPES)
def test_tiny_checkpoints(shape, tmp_path):
    folder = tiny.write_model(tmp_path, **SHAPES[shape])
    difference, _, ours, theirs = parity.compare(minigen.load(folder, dtype="float32"), folder, PROMPT, 16)
    assert difference < 1e-4
    assert ours == theirs


def test_rope_parameters_which_mlx_lm_reads_only_in_the_older_form(tmp_path):
    ours, theirs = {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}}, {"rope_scaling": LLAMA3, "rope_theta": 500.0}
    model = minigen.load(tiny.write_model(tmp_path / "ours", **ours), dtype="float32")._batch.model
    expected = peer.load(tiny.write_model(tmp_path / "theirs", **theirs), mx.float32)(mx.array([PROMPT]))[0]
    assert mx.abs(model([Row(PROMPT, 0, KVCache(300, 300), 300)]) - expected).max().item() < 1e-4


def test_smollm_gives_the_same_64_tokens(smollm):
    prompt, _ = smollm._encode(minigen.Request("Write a long story about a lighthouse keeper."), None)
    _, _, ours, theirs = parity.compare(smollm, SMOLLM, prompt, 64)
    assert ours == theirs and len(ours) == 64


def test_smollm_prompts_equal_those_of_transformers(smollm):
    transformers = pytest.importorskip("transformers")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": json.dumps({"é": "<b>"})}]
    expected = transformers.AutoTokenizer.from_pretrained(SMOLLM).apply_chat_template(
        messages, add_generation_prompt=True
    )
    assert smollm._tokenizer.encode_chat(messages) == expected["input_ids"]
