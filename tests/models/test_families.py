"""Experts, Gemma and Phi against mlx-lm, in each layout that their files have."""

import json

import mlx.core as mx
import pytest
import tiny

import minigen
from minigen.models.config import read_config
from tests.models.shapes import FAMILIES, FOUR_BITS, GRANITE_4, PROMPT, TOLERANCE

mlx_lm = pytest.importorskip("mlx_lm")
import parity  # noqa: E402
import peer  # noqa: E402


def converted(folder, target, **options):
    mlx_lm.convert(str(folder), str(target), **options)
    return target


def assert_equal(ours, theirs, monkeypatch):
    model = peer.load(theirs, mx.float32)
    for kernels in ["cpu", "gpu"]:
        monkeypatch.setenv("MINIGEN_KERNELS", kernels)
        checks = parity.compare(minigen.load(ours, dtype="float32"), model, PROMPT[:70], 6, TOLERANCE)
        assert [check for check in checks if not check.agrees or "tie" in check.finding] == []


@pytest.mark.parametrize("layout", ["hub", "hub-4-bit", "mlx", "mlx-4-bit"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_layer_equals_that_of_mlx_lm(family, layout, tmp_path, monkeypatch):
    settings = FAMILIES[family] | ({"quantization": FOUR_BITS} if layout == "hub-4-bit" else {})
    folder = theirs = tiny.write_model(tmp_path / "hub", **settings)
    if layout.startswith("mlx"):
        folder = theirs = converted(folder, tmp_path / "mlx", quantize=layout == "mlx-4-bit", q_group_size=32)
    elif "moe" in family and layout == "hub-4-bit":  # mlx-lm reads those layouts only unquantized
        theirs = tiny.write_model(tmp_path / "plain", **FAMILIES[family], edit=round_to_four_bits)
    assert_equal(folder, theirs, monkeypatch)


def round_to_four_bits(weights):
    for name, weight in weights.items():
        if weight.ndim > 1:
            weights[name] = mx.dequantize(*mx.quantize(weight, **FOUR_BITS), **FOUR_BITS)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_gemma_for_images_gives_its_text_model(prefix, tmp_path, monkeypatch):
    def nest(weights):
        for name in list(weights):
            weights[name.replace("model.", prefix, 1)] = weights.pop(name)
        weights["vision_tower.encoder.weight"] = weights["multi_modal_projector.weight"] = mx.ones((2, 2))

    plain = tiny.write_model(tmp_path / "plain", **FAMILIES["gemma3"])
    nested = tiny.write_model(tmp_path / "nested", **FAMILIES["gemma3"], edit=nest)
    text = json.loads((plain / "config.json").read_text()) | {"layer_types": ["sliding_attention", "full_attention"]}
    ropes = {"full_attention": text.pop("rope_scaling") | {"rope_theta": text.pop("rope_theta")}}
    text["rope_parameters"] = ropes | {"sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
    outer = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"], "text_config": text}
    (nested / "config.json").write_text(json.dumps(outer))
    assert_equal(nested, plain, monkeypatch)


def test_mistral_for_images_gives_its_text_model(tmp_path, monkeypatch):
    def nest(weights):
        for name in list(weights):
            weights[f"language_model.{name}"] = weights.pop(name)
        weights["vision_tower.patch_conv.weight"] = weights["multi_modal_projector.norm.weight"] = mx.ones((2, 2))

    folder = tiny.write_model(tmp_path, model_type="mistral", head_dim=32, edit=nest)
    text = json.loads((folder / "config.json").read_text())
    outer = {"model_type": "mistral3", "architectures": ["Mistral3ForConditionalGeneration"], "text_config": text}
    (folder / "config.json").write_text(json.dumps(outer))
    ours, theirs = minigen.load(folder).logits(PROMPT[:70]), peer.load(folder, mx.float32)(mx.array([PROMPT[:70]]))[0]
    assert mx.allclose(ours, theirs, atol=TOLERANCE)


def test_gemma_never_runs_in_float16(tmp_path, monkeypatch):
    monkeypatch.setattr(minigen.models.device, "default_dtype", lambda: None)  # as on a GPU
    folder = tiny.write_model(tmp_path, **FAMILIES["gemma3"], dtype=mx.float16)
    with minigen.load(folder) as engine:
        assert engine._batch.model.norm.dtype == mx.bfloat16
    with pytest.raises(minigen.ModelError, match="overflows in float16"):
        minigen.load(folder, dtype="float16")


@pytest.mark.parametrize("family", ["mixtral", "gemma3", "phi4-mini"])
def test_prefixes_drafts_and_constraints_change_no_token(family, tmp_path):
    folder = tiny.write_model(tmp_path, **FAMILIES[family])
    plain, engine = minigen.load(folder, drafting=False, prefix_cache_bytes=0), minigen.load(folder)
    options = {"constraint": minigen.Regex("(the quick brown fox [0-9]){4}")}
    engine.generate(PROMPT[:60], **options)
    result = engine.generate(PROMPT[:70], **options)
    assert result.tokens == plain.generate(PROMPT[:70], **options).tokens and result.cached_tokens >= 60


def test_a_draft_pays_for_the_experts_that_it_brings(tmp_path, folder):
    dense = minigen.load(folder)._batch.backend
    sparse = minigen.load(tiny.write_model(tmp_path, **FAMILIES["mixtral"]))._batch.backend
    assert sparse.draft_cost(1, 1) == pytest.approx(1.5 * dense.draft_cost(1, 1))  # 3 of 4 experts, against 2
    assert sparse.draft_cost(16, 1) == pytest.approx(dense.draft_cost(16, 1), rel=1e-3)


def test_defaults_are_those_of_transformers(tmp_path):
    def config(**settings):
        (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIG | {"vocab_size": 300} | settings))
        return read_config(tmp_path)

    smollm = {"model_type": "smollm3", "no_rope_layers": [1, 0]}
    assert config(**GRANITE_4, position_embedding_type=None).ropes == [None, None]
    assert config(**smollm, rope_theta=None) == config(**smollm, rope_theta=2e6) != config(**smollm)
    assert config(**smollm, use_sliding_window=True, sliding_window=16).windows == [None, 16]
