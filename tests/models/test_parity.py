"""The forward pass against mlx-lm's, in float32."""

import json

import mlx.core as mx
import pytest
import tiny

import minigen
from tests.conftest import SMOLLM
from tests.models.shapes import LLAMA3, PROMPT, SHAPES

pytest.importorskip("mlx_lm")
import parity  # noqa: E402
import peer  # noqa: E402


@pytest.mark.parametrize("shape", SHAPES)
def test_tiny_checkpoints(shape, tmp_path):
    folder = tiny.write_model(tmp_path, **SHAPES[shape])
    difference, _, ours, theirs = parity.compare(minigen.load(folder, dtype="float32"), folder, PROMPT, 16)
    assert difference < 1e-4
    assert ours == theirs


def test_rope_parameters_which_mlx_lm_reads_only_in_the_older_form(tmp_path):
    ours, theirs = {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}}, {"rope_scaling": LLAMA3, "rope_theta": 500.0}
    engine = minigen.load(tiny.write_model(tmp_path / "ours", **ours), dtype="float32")
    expected = peer.load(tiny.write_model(tmp_path / "theirs", **theirs), mx.float32)(mx.array([PROMPT]))[0]
    assert mx.abs(engine.logits(PROMPT) - expected).max().item() < 1e-4


def test_smollm_gives_the_same_64_tokens(smollm):
    prompt = smollm.tokenize("Write a long story about a lighthouse keeper.")
    _, _, ours, theirs = parity.compare(smollm, SMOLLM, prompt, 64)
    assert ours == theirs and len(ours) == 64


def test_smollm_prompts_equal_those_of_transformers(smollm):
    transformers = pytest.importorskip("transformers")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": json.dumps({"é": "<b>"})}]
    expected = transformers.AutoTokenizer.from_pretrained(SMOLLM).apply_chat_template(
        messages, add_generation_prompt=True
    )
    assert smollm.tokenize(messages) == expected["input_ids"]


def test_scores_and_usual_tokens(smollm):
    text = " quick brown fox jumps over the lazy dog."
    ids = smollm.tokenize("The" + text, raw=True)
    logits = peer.load(SMOLLM, mx.float32)(mx.array([ids]))[0]
    logprobs = logits - mx.logsumexp(logits, axis=1, keepdims=True)
    expected = sum(logprobs[index, token].item() for index, token in enumerate(ids[1:]))
    assert smollm.score("The", [text], raw=True) == pytest.approx([expected], abs=0.01)
    result = smollm.generate("The", raw=True, constraint=minigen.Choice([text]), logprobs=0)
    assert result.tokens == ids[1:] and len(result.tokens) == 9
    assert sum(entry.logprob for entry in result.logprobs) == pytest.approx(expected, abs=0.01)
