"""The GPU's path against the CPU's, and what it promises about memory and about the device's queue."""

import random

import mlx.core as mx
import pytest
import tiny

import minigen
from minigen import JsonSchema, Request
from minigen.core.cache import Row, forward
from minigen.models import buckets, cpu, device
from tests.models.shapes import TOLERANCE

ENDLESS = {"logit_bias": {1: -100}}
LIST = JsonSchema({"type": "array", "items": {"properties": {"name": {"type": "boolean"}}}, "minItems": 3})


@pytest.fixture
def load(monkeypatch):
    def load(kernels, folder, **options):
        monkeypatch.setenv("MINIGEN_KERNELS", kernels)
        return minigen.load(folder, dtype="float32", **options)

    return load


def room_taken(engine):
    return sum(bucket.capacity * bucket.room for bucket in engine._batch.caches.occupants())


@pytest.mark.parametrize("seed", range(6))
def test_any_rows_give_the_logits_of_separate_caches(seed, load, tmp_path):
    """Rows join, idle, rewind, outgrow their bucket and leave. One that leaves has filled its slot with NaN."""
    rng = random.Random(seed)
    window = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 40} if seed % 2 else {}
    engine = load("gpu", tiny.write_model(tmp_path, **window))
    model = engine._batch.model
    sides = [buckets.BucketedCaches(model, 10**6), cpu.RowCaches()]
    sides[0].folds = seed % 3 == 0
    lengths = {}
    for _ in range(40):
        if len(lengths) < 2 or (len(lengths) < 6 and rng.random() < 0.4):
            lengths[tuple(side.open(1, 2048) for side in sides)] = 0
        if len(lengths) > 1 and rng.random() < 0.2:
            leaving = rng.choice(list(lengths))
            del lengths[leaving]
            for keys, values in leaving[0].place[0].layers if leaving[0].place else ():
                keys[leaving[0].place[1]] = values[leaving[0].place[1]] = mx.nan
            sides[0].close(leaving[0])
        plans = []
        for pair in rng.sample(list(lengths), rng.randint(1, len(lengths))):
            start = max(lengths[pair] - rng.choice([0, 0, 0, 3, 30]), 0)
            tokens = rng.choices(range(2, 300), k=rng.choice([1, 1, 1, 2, 5, 6, 130]))
            plans.append((pair, start, tokens))
            lengths[pair] = start + len(tokens)
        logits = []
        for index, side in enumerate(sides):
            rows = [Row(pair[index], start, tokens, min(len(tokens), 3)) for pair, start, tokens in plans]
            logits.append(forward(model, rows, side.attention(rows)))
        assert mx.abs(logits[0] - logits[1]).max().item() < TOLERANCE


@pytest.mark.parametrize("seed", range(4))
def test_random_traffic_gets_the_same_answers_on_both_paths(seed, load, folder):
    rng = random.Random(seed)
    reference = load("cpu", folder, drafting=False, prefix_cache_bytes=0)
    engine = load("gpu", folder, max_batch=rng.randint(3, 6), drafting=seed > 0, kv_cache_bytes=512 * 2048)
    jobs = []
    for number in range(12):
        prompt = [7, 8, 9] * rng.choice([0, 20, 80, 165]) + rng.choices(range(2, 300), k=rng.randint(1, 14))
        options = rng.choice([ENDLESS, {"constraint": LIST}, {"top_p": 0.9}, {"stop": ["ab", "ing"], "temperature": 1}])
        jobs.append(engine.submit(Request(prompt, max_tokens=rng.randint(12, 40), seed=number, **options)))
        for _ in range(rng.randrange(8)):
            engine.step()
            assert room_taken(engine) <= 2048
        if rng.random() < 0.2:
            engine.cancel(rng.choice(jobs))
    for job in jobs:
        result, [expected] = engine._wait_for(job), reference.generate_batch([job.request])
        if job.cancelled:
            assert expected.text.startswith(result.text.rstrip("\ufffd")) or expected.finish_reason != "stop"
        else:
            assert (result.tokens, result.finish_reason) == (expected.tokens, expected.finish_reason)
    assert room_taken(engine) == 0


def test_a_long_request_leaves_the_short_ones_short(load, folder):
    engine = load("gpu", folder)
    for length in [1500, *range(10, 17)]:
        engine.submit(Request([length % 300] * length, max_tokens=400, **ENDLESS))
    for _ in range(5):
        engine.step()
    assert room_taken(engine) == 2048 + 7 * 256


@pytest.mark.parametrize("size", [1, 6])
def test_a_step_submits_twice_and_reads_only_after_the_next_pass_is_queued(size, load, folder, monkeypatch):
    engine = load("gpu", folder, drafting=False)
    text = minigen.Regex("[a-z]+!")
    for number in range(size):
        engine.submit(
            Request("a", constraint=text, top_p=0.9, seed=number, logprobs=2, presence_penalty=1, logit_bias={35: -100})
        )
    for _ in range(4):
        engine.step()
    events = []
    watched = [(mx, "async_eval"), (mx, "eval"), (mx.fast, "rope"), (mx.fast, "scaled_dot_product_attention")]
    for owner, name in [*watched, (mx.array, "tolist")]:
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, real=real, name=name, **k: events.append(name) or real(*a, **k))
    engine.step()
    layer = ["rope", "scaled_dot_product_attention"]
    assert events[:6] == ["async_eval", *layer, *layer, "async_eval"] and set(events[6:]) == {"tolist"}


@pytest.mark.parametrize("grouping", [7, 8])
def test_metal_would_fuse_every_attention_call(grouping, load, tmp_path, monkeypatch):
    engine = load("gpu", tiny.write_model(tmp_path, num_attention_heads=grouping, num_key_value_heads=1, head_dim=8))
    engine._batch.backend = engine._batch.backend._replace(draft_cost=lambda rows, added: 1)
    engine._batch.max_prefill_tokens, calls, real = 20, [], mx.fast.scaled_dot_product_attention

    def record(q, k, v, *, mask, scale):
        calls.append((q.shape[2], mask))
        return real(q, k, v, mask=mask, scale=scale)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", record)
    for length in range(41, 50):
        engine.generate([length] * length, max_tokens=1)
    assert {20, 9} <= {queries for queries, _ in calls} and not any(isinstance(mask, mx.array) for _, mask in calls)
    forced = minigen.Choice(["x, y, z and the kiwi"])
    results = engine.generate_batch(Request([5 + length] * length, constraint=forced) for length in range(1, 9))
    assert all(result.steps < len(result.tokens) for result in results)
    assert all(queries > 8 or queries * grouping <= 32 for queries, _ in calls)


def test_a_finished_request_raises_the_peak_by_no_more_than_its_prefix(load, tmp_path):
    """The keys are wide, so that all else is small beside them."""
    engine = load("gpu", tiny.write_model(tmp_path, num_key_value_heads=4, head_dim=256), drafting=False)
    first, *_ = (engine.submit(Request([5 + n] * 60, max_tokens=30 if n else 12, **ENDLESS)) for n in range(6))
    while first.last.position < 6:
        engine.step()

    def peak_of(steps):
        mx.synchronize(engine._thread.stream)
        mx.reset_peak_memory()
        for _ in range(steps):
            engine.step()
            mx.synchronize(engine._thread.stream)
        return mx.get_peak_memory()

    before, after = peak_of(3), peak_of(8)
    assert first.result and after - before <= 72 * 2 * 2 * 4 * 256 * 4


@pytest.mark.parametrize(("wired", "before", "limits"), [("", 0, [600]), ("", 900, [600, 900]), ("0", 0, [])])
def test_only_the_weights_and_the_cache_of_buffers_are_wired(wired, before, limits, monkeypatch):
    asked = []
    monkeypatch.setenv("MINIGEN_WIRED", wired)
    monkeypatch.setattr(device, "on_cpu", lambda: False)
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(device, "BUFFER_CACHE_BYTES", 100)
    monkeypatch.setattr(device, "memory_bytes", lambda: 1000)
    monkeypatch.setattr(mx, "clear_cache", lambda: asked.append("cleared"))
    monkeypatch.setattr(mx, "get_active_memory", lambda: 0)
    monkeypatch.setattr(mx, "set_cache_limit", lambda _: 0)
    monkeypatch.setattr(mx, "set_wired_limit", lambda limit: asked.append(limit) or before)
    device.tune_memory(500)
    assert asked == (["cleared", *limits] if limits else [])


@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
def test_a_layer_with_a_window_is_given_only_its_keys(kernels, load, tmp_path, monkeypatch):
    engine = load(kernels, tiny.write_model(tmp_path, layer_types=["sliding_attention"] * 2, sliding_window=16))
    engine._batch.max_prefill_tokens, beyond_the_queries, real = 64, [], mx.fast.scaled_dot_product_attention

    def record(q, k, v, **options):
        beyond_the_queries.append(k.shape[2] - q.shape[2])
        return real(q, k, v, **options)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", record)
    engine.generate_batch(Request([size % 200] * size, max_tokens=20, **ENDLESS) for size in (270, 350, 450))
    engine.score([9] * 300, ["ab", "cd"])
    assert max(beyond_the_queries) == 15
