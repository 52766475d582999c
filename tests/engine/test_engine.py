import dataclasses
import gc
import itertools
import random
import re
import subprocess
import sys
import threading
import time
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import oracle
import pytest

import minigen
from minigen import Choice, JsonSchema, Regex, Request, RequestError
from minigen.automata.limits import WorkStopped
from minigen.core.memo import cache_budget
from minigen.engine import slow
from minigen.engine.prefixes import shared_length
from tests import generators
from tests.models.shapes import TOLERANCE
from tests.scripted import PROMPT, scripted, writes

LIST = JsonSchema({"type": "array", "items": {"type": "integer"}, "minItems": 4})
ENDLESS = {"logit_bias": {1: -100}}


@pytest.fixture
def alone(folder):
    engine = minigen.load(folder, drafting=False, prefix_cache_bytes=0)
    return lambda request: engine.generate_batch([request])[0]


def finish(engine, *jobs):
    while any(job.result is None for job in jobs):
        engine.step()
    return [job.result for job in jobs]


def test_one_constraint_serves_two_calls_in_a_row(engine):
    digits = Regex(r"\d{4}")
    first, second = (engine.generate("Which year?", constraint=digits) for _ in range(2))
    assert re.fullmatch(r"\d{4}", first.text) and second.text == first.text


def test_one_constraint_serves_two_interleaved_streams(engine, alone):
    streams = [engine.stream(prompt, constraint=LIST, max_tokens=30) for prompt in "ab"]
    pieces = list(itertools.zip_longest(*streams, fillvalue=""))
    for prompt, stream, own in zip("ab", streams, zip(*pieces)):
        assert "".join(own) == stream.result.text == alone(Request(prompt, constraint=LIST, max_tokens=30)).text


@pytest.mark.parametrize("schema_first", [False, True])
def test_a_schema_request_and_a_plain_one_join_each_other(schema_first, engine, alone):
    requests = [Request("plain", max_tokens=40, **ENDLESS), Request("json", constraint=LIST, max_tokens=40)]
    requests = requests[::-1] if schema_first else requests
    running = engine.submit(requests[0])
    for _ in range(2):
        engine.step()
    assert running.result is None
    results = finish(engine, running, engine.submit(requests[1]))
    assert [result.tokens for result in results] == [alone(request).tokens for request in requests]


def explode(*_):
    raise ZeroDivisionError("boom")


@pytest.mark.parametrize("stage", ["row", "sampler_input", "accept"])
def test_a_row_that_raises_leaves_its_neighbours_running(stage, engine, alone):
    requests = [Request(prompt, constraint=LIST, max_tokens=20) for prompt in "abc"]
    jobs = [engine.submit(request) for request in requests]
    engine.step()
    setattr(jobs[1], stage, explode)
    first, failed, last = finish(engine, *jobs)
    assert (failed.finish_reason, failed.error) == ("error", "ZeroDivisionError: boom")
    assert failed.text and alone(requests[1]).text.startswith(failed.text)
    assert [first.text, last.text] == [alone(requests[0]).text, alone(requests[2]).text]


@pytest.mark.parametrize("culprit", [1, None])
def test_a_failure_on_the_device_fails_only_its_own_row(culprit, engine, alone, expects_fallback, tmp_path):
    """The failure comes inside `eval`, after every cache has been made to depend on it. With no culprit it passes."""
    requests = [Request(prompt, max_tokens=20, **ENDLESS) for prompt in "abc"]
    jobs = [engine.submit(request) for request in requests]
    for _ in range(3):
        engine.step()
    batch, embed, submit, failures = engine._batch, engine._batch.model.embed, engine._batch.launch, []

    def unreadable(tokens):
        mx.save(tmp_path / "zeros.npy", mx.zeros((5000, 64)))
        lazy = mx.load(tmp_path / "zeros.npy")
        (tmp_path / "zeros.npy").write_bytes(b"")
        return embed(tokens) + lazy[0]

    def failing(rows, *tokens):
        is_guilty = not failures if culprit is None else any(row.cache is jobs[culprit].cache for row in rows)
        failures.extend([len(rows)] * is_guilty)
        batch.model.embed = unreadable if is_guilty else embed
        logits = submit(rows, *tokens)
        mx.eval(logits)
        return logits

    batch.launch = failing
    results = finish(engine, *jobs)
    assert failures == ([3] if culprit is None else [3, 1])
    for index, (request, result) in enumerate(zip(requests, results)):
        assert result.finish_reason == "error" if index == culprit else result.tokens == alone(request).tokens


def random_request(rng):
    """A request, and a function that tells whether a text meets its constraint."""
    options = {"max_tokens": rng.randint(1, 50), "seed": rng.randrange(100), "logprobs": rng.choice([None, 2])}
    options |= rng.choice([{}, {}, {"temperature": 1.5}, {"top_p": 0.8}, {"top_k": 5, "min_p": 0.1}])
    options |= rng.choice([{}, {}, {"repetition_penalty": 1.3}, {"frequency_penalty": 0.5, "presence_penalty": -2}])
    prompt = "the same opening " * rng.randint(0, 4) + "".join(rng.choices("ab ", k=rng.randint(1, 30)))
    if (kind := rng.random()) < 0.3:
        return Request(prompt, stop=rng.choice([None, "a", ["b", '":']]), **options), lambda text: True
    if kind < 0.5:
        source, regex = generators.satisfiable(lambda: generators.pattern(rng), Regex)
        return Request(prompt, constraint=regex, **options), re.compile(source, re.ASCII).fullmatch
    source, schema = generators.satisfiable(
        lambda: generators.schema(rng, kind=rng.choice(["array", "object"])), JsonSchema
    )
    return Request(prompt, constraint=schema, **options), lambda text: oracle.checker(source)(text) is None


@pytest.mark.parametrize("seed", range(10))
def test_random_mixes_are_sound_isolated_and_contained(seed, folder, alone):
    rng = random.Random(seed)
    engine = minigen.load(folder, max_batch=rng.randint(2, 6), prefix_cache_bytes=rng.choice([0, 20_000, 10**7]))
    engine._batch.max_prefill_tokens = rng.choice([3, 16, 256])
    entries = []
    for request, is_valid in (random_request(rng) for _ in range(14)):
        expected = alone(request)
        if expected.error:
            assert "the constraint needs" in expected.error
            continue
        entries.append((engine.submit(request), expected, is_valid))
        for _ in range(rng.randrange(5)):
            engine.step()
        victim = rng.choice(entries)[0]
        if rng.random() < 0.15:
            engine.cancel(victim)
        elif rng.random() < 0.1:
            victim.accept = explode
    for job, expected, is_valid in entries:
        [result] = finish(engine, job)
        if result.finish_reason in ("cancelled", "error"):
            assert job.cancelled or job.accept is explode
        else:
            assert (result.tokens, result.text, result.finish_reason) == (
                expected.tokens,
                expected.text,
                expected.finish_reason,
            )
            assert is_valid(result.text) and len(result.tokens) <= job.request.max_tokens
            assert result.logprobs is None or [entry.token for entry in result.logprobs] == result.tokens
    assert not engine._batch.running


def test_requests_wait_in_order(folder):
    for limit in ({"max_batch": 1}, {"kv_cache_bytes": 512 * 30}):  # 512 bytes a token
        engine = minigen.load(folder, dtype="float32", **limit)
        jobs = [engine.submit(Request([5] * 10, max_tokens=count, **ENDLESS)) for count in (15, 10, 1)]
        for index, job in enumerate(jobs):
            finish(engine, job)
            assert not any(later.prompt_read for later in jobs[index + 1 :]) or (
                "kv_cache_bytes" in limit and index == 1
            )
    with pytest.raises(RequestError, match="kv_cache_bytes"):
        engine.generate([5] * 10, max_tokens=21)


def test_a_long_prompt_shares_steps_with_a_running_request(engine):
    running = engine.submit(Request("a", max_tokens=99, **ENDLESS))
    engine._batch.limits = engine._batch.limits._replace(drafting=False)
    for _ in range(2):
        engine.step()
    engine._batch.max_prefill_tokens = 100
    long = engine.submit(Request([5] * 1000))
    for _ in range(5):
        before = running.last.position
        engine.step()
        assert running.last.position > before
    assert long.prompt_read == 500


def test_prefix_reuse(folder, engine, alone):
    document = [2 + n * n % 200 for n in range(600)]
    requests = [Request([*document, question, 3], max_tokens=8) for question in (7, 8, 9)]
    results = engine.generate_batch(requests) + engine.generate_batch(requests[:1])
    assert [result.cached_tokens for result in results] == [0, 600, 600, 601]
    assert [result.tokens for result in results] == [alone(request).tokens for request in requests + requests[:1]]
    assert alone(requests[0]).cached_tokens == 0

    small = minigen.load(folder, dtype="float32", prefix_cache_bytes=512 * 100)
    assert [small.generate(document, max_tokens=1).cached_tokens for _ in range(2)] == [0, 100]
    small.generate(document[::-1], max_tokens=1)
    assert sum(layer.nbytes for branch in small._batch.prefixes.branches for layer in branch.layers) == 512 * 100


@pytest.mark.parametrize("seed", range(3))
def test_the_prefix_cache_keeps_each_token_once_and_finds_the_longest_prefix(seed, folder, alone):
    rng, engine, fed = random.Random(seed), minigen.load(folder), []
    for _ in range(25):
        earlier = rng.choice(fed or [[]])
        request = Request(earlier[: rng.randint(0, len(earlier))] + rng.choices([5, 6, 7], k=6), max_tokens=1)
        [result] = engine.generate_batch([request])
        assert result.cached_tokens == max((shared_length(each, list(request.prompt[:-1])) for each in fed), default=0)
        assert result.tokens == alone(request).tokens
        fed.append(list(request.prompt))
    starts = {tuple(each[:end]) for each in fed for end in range(1, len(each) + 1)}
    assert sum(branch.layers[0].shape[2] for branch in engine._batch.prefixes.branches) == len(starts)


def test_a_full_prefix_cache_keeps_the_opening_and_the_newest_ends(folder):
    engine, opening = minigen.load(folder, dtype="float32", prefix_cache_bytes=512 * 100), [5] * 70
    for end in range(6, 16):
        engine.generate(opening + [end] * 10, max_tokens=1)
    assert [engine.generate(opening + [end] * 10, max_tokens=1).cached_tokens for end in (15, 13, 6)] == [79, 79, 70]


def test_drafts_save_passes(folder):
    schema = JsonSchema({"type": "array", "items": {"const": {"quantity": 1}}, "maxItems": 5})
    text = "[" + ",".join(['{"quantity":1}'] * 5) + "]"
    fast, slow = (
        scripted(folder, writes(text), drafting=on).generate(PROMPT, constraint=schema) for on in (True, False)
    )
    assert fast.tokens == slow.tokens and fast.text == text
    assert slow.steps == len(slow.tokens) > 2 * fast.steps


def test_stop_strings_match_across_tokens_and_are_never_shown(folder):
    engine = scripted(folder, writes("x the ab the abc ß 😀 END more"))
    for stop, expected in {
        "e abc": "x the ab th",
        "😀 E": "x the ab the abc ß ",
        "more!": "x the ab the abc ß 😀 END more",
    }.items():
        stream = engine.stream(PROMPT, stop=stop, logprobs=0)
        assert "".join(stream) == stream.result.text == expected and stream.result.finish_reason == "stop"
        assert b"".join(engine.vocabulary.tokens[entry.token] for entry in stream.result.logprobs).decode() == expected


def test_a_leading_space_is_dropped_except_when_continuing_text(piece_folder):
    engine = scripted(piece_folder, lambda text: [b"" if text.endswith(b" the") else b" the"])
    assert engine.generate("x").text == engine.generate("x", constraint=Choice(["the", "a"])).text == "the"
    assert (
        engine.generate("x", raw=True).text == engine.generate("x", raw=True, constraint=Regex(" ?the")).text == " the"
    )


def test_closing_or_dropping_a_stream_cancels_it(engine):
    stream = engine.stream("a", max_tokens=999, **ENDLESS)
    first = next(stream)
    stream.close()
    assert stream.result.finish_reason == "cancelled" and stream.result.text.startswith(first)
    next(engine.stream("a", max_tokens=999, **ENDLESS))
    engine.step()
    assert not engine._batch.running


def test_threads_share_a_batch(engine, alone):
    requests = [Request(f"p{n}", constraint=LIST if n % 2 else None, max_tokens=60, seed=n, top_k=9) for n in range(12)]
    sizes, run = [], engine._batch.schedule
    engine._batch.schedule = lambda jobs: sizes.append(len(jobs)) or run(jobs)
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda request: engine.generate(**vars(request)), requests))
    assert [result.tokens for result in results] == [alone(request).tokens for request in requests]
    assert max(sizes) > 1


def test_the_process_exits_cleanly_while_threads_are_generating(folder):
    script = """if True:
        import minigen, sys, threading, time
        engine = minigen.load(sys.argv[1])
        def work():
            while True:
                engine.generate("a", top_p=0.9, constraint=minigen.Regex("[a-z]{50}"))
        for _ in range(3):
            threading.Thread(target=work, daemon=True).start()
        engine.generate("b", max_tokens=50)
    """
    for _ in range(3):
        done = subprocess.run([sys.executable, "-c", script, folder], capture_output=True, timeout=60)
        assert (done.returncode, done.stderr) == (0, b"")


def test_ctrl_c_anywhere_in_a_call_of_step_changes_no_answer(engine, alone):
    requests = [
        Request("ab " * 9, constraint=LIST, max_tokens=25),
        Request("ab " * 8, max_tokens=25, stop="the", top_k=9, seed=1),
    ]
    expected, rng, interrupts = [alone(request).text for request in requests], random.Random(0), 0

    def interrupt_a_call(frame, event, _):
        nonlocal countdown
        if (
            "minigen" in frame.f_code.co_filename
            and frame.f_code.co_name != "__del__"
            and not frame.f_code.co_flags & 0x20
        ):
            countdown -= 1
            if countdown == 0:
                raise KeyboardInterrupt

    for _ in range(15):
        jobs = [engine.submit(request) for request in requests]
        while any(job.result is None for job in jobs):
            countdown = rng.randint(1, 20)
            sys.settrace(interrupt_a_call)
            try:
                engine.step()
            except KeyboardInterrupt:
                interrupts += 1
            finally:
                sys.settrace(None)
        assert [job.result.text for job in jobs] == expected
    assert interrupts > 50


def test_one_thread_runs_the_model_whoever_calls(engine):
    threads, launch = set(), engine._batch.launch
    engine._batch.launch = lambda *rows: threads.add(threading.current_thread()) or launch(*rows)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda prompt: engine.generate(prompt, max_tokens=3), "abcdefgh"))
    finish(engine, engine.submit(Request("a", max_tokens=3)))
    [thread] = threads
    engine.close()
    assert thread.name == "minigen" and not thread.is_alive()


def test_an_exception_reaches_its_caller_with_its_traceback(engine):
    engine._batch.model.embed = explode
    for use in (lambda: engine.generate("a"), lambda: engine.logits([5])):
        with pytest.raises((minigen.MinigenError, ZeroDivisionError)) as raised:
            use()
        assert "in explode" in "".join(traceback.format_exception(raised.value))


def test_logits_that_are_not_finite_are_an_error(engine):
    engine._batch.model.norm = engine._batch.model.norm * mx.nan
    mx.eval(engine._batch.model.norm)  # the engine's thread cannot use this thread's stream
    with pytest.raises(minigen.ModelError, match="not finite"):
        engine.generate("a", constraint=LIST)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": [5, 9999]}, "9999"),
        ({"prompt": [5] * 3000}, "3000.*2048"),
        ({"prompt": [{"role": "user"}]}, r"prompt\[0\]"),
        ({"prompt": "\ud800"}, "Unicode"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": float("nan")}, "top_p"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"logit_bias": {9999: 1}}, "logit_bias.*9999"),
        ({"stop": ""}, "stop"),
        ({"stop_loops": "never"}, "stop_loops"),
        ({"thinking": "yes"}, "thinking"),
        ({"template_options": {"messages": []}}, "template_options"),
        ({"tool_choice": "required"}, "not in tools"),
        ({"tools": [{"name": "f"}]}, r"tools\[0\]"),
        ({"raw": True, "tools": [{"function": {"name": "f"}}]}, "tools needs a chat template"),
        ({"continue_final_message": True}, "from the assistant"),
        ({"constraint": 5}, "JsonSchema"),
    ],
)
def test_bad_requests(options, message, engine):
    with pytest.raises(RequestError, match=message):
        engine.generate(**{"prompt": "a"} | options)


def test_generate_batch_finishes_the_rest(engine):
    results = engine.generate_batch([Request("a", max_tokens=1), Request([9999]), Request("a", constraint=Regex(""))])
    assert [result.finish_reason for result in results] == ["length", "error", "stop"]
    with pytest.raises(dataclasses.FrozenInstanceError):
        Request("a").max_tokens = 1


def test_a_job_is_cancelled_only_by_its_own_engine(engine, folder):
    job = engine.submit(minigen.Request("hi", max_tokens=2))
    with pytest.raises(minigen.RequestError, match="this engine"):
        minigen.load(folder).cancel(job)
    assert not job.cancelled


def test_tokenize_gives_what_generate_feeds(engine):
    for options in ({}, {"raw": True}, {"constraint": LIST, "show_schema": True}):
        ids = engine.tokenize("hello", **options)
        assert engine.generate("hello", max_tokens=12, **options).prompt_tokens == len(ids)
    assert b'"minItems": 4' in b"".join(engine.vocabulary.tokens[token] for token in ids)
    assert engine.generate(engine.tokenize("hello"), max_tokens=9).text == engine.generate("hello", max_tokens=9).text


def test_logits_and_scores_agree_and_disturb_no_request(engine, alone):
    request = Request("a", max_tokens=30, **ENDLESS)
    job = engine.submit(request)
    engine.step()
    engine._batch.max_prefill_tokens = 4
    texts, expected = ["xyzxyzxyz", "", "</s>", "é"], []
    for text in texts:
        prompt = engine.tokenize("question")
        ids = [engine.vocabulary.tokens.index(bytes([byte])) for byte in text.encode()]
        logits = engine.logits(prompt + ids)
        assert logits.shape == (len(prompt + ids), len(engine.vocabulary)) and logits.dtype == mx.float32
        logprobs = logits - mx.logsumexp(logits, axis=1, keepdims=True)
        expected.append(sum(logprobs[index, token].item() for index, token in enumerate(ids, len(prompt) - 1)))
    assert engine.score("question", texts) == pytest.approx(expected, abs=1e-3)
    assert finish(engine, job)[0].tokens == alone(request).tokens
    for bad in ([], [9999], "text", [5] * 3000):
        with pytest.raises(RequestError, match="tokens"):
            engine.logits(bad)
    with pytest.raises(RequestError, match="list of strings"):
        engine.score("question", "one text")


def test_cancelled_requests_leave_the_queue(folder):
    engine = minigen.load(folder, max_batch=1)
    jobs = [engine.submit(Request("a", max_tokens=3)) for _ in range(4)]
    engine.step()
    engine.cancel(jobs[2])
    assert (engine.running, engine.waiting, jobs[2].result.finish_reason) == (1, 2, "cancelled")
    finish(engine, *jobs)
    assert (engine.running, engine.waiting) == (0, 0)


def test_work_that_moves_to_the_background_gives_the_same_answer(engine, alone, monkeypatch):
    """Every few checks, the time is up, wherever that is."""
    rng, moved = random.Random(0), []

    def check_time(job, _):
        if rng.random() < 0.05:
            moved.append(job)
            raise WorkStopped

    for request, _ in [random_request(rng) for _ in range(16)]:
        if not request.constraint or (expected := alone(request)).error:
            continue
        cache_budget.clear()
        with monkeypatch.context() as patch:
            patch.setattr(slow.SlowJob, "_check_time", check_time)
            job, neighbour = engine.submit(request), engine.submit(Request("a", max_tokens=9, **ENDLESS))
            result, _ = finish(engine, job, neighbour)
        assert (result.tokens, result.finish_reason) == (expected.tokens, expected.finish_reason)
    assert len(moved) > 20


def endless_mask(job, monkeypatch):
    """Returns an event that is set once the mask is being made on a worker."""
    started = threading.Event()
    monkeypatch.setattr(slow, "SECONDS_IN_STEP", 0.03)

    def mask(*_):
        while True:
            if threading.current_thread().name.startswith("minigen-worker"):
                started.set()
            time.sleep(0.001)
            cache_budget.spend(1)

    job.guide.mask = mask
    return started


def test_a_slow_mask_stops_no_neighbour_and_ends_with_its_request(engine, alone, monkeypatch):
    stuck = [engine.submit(Request("a", constraint=Regex("[a-z]+"))) for _ in range(3)]
    started = [endless_mask(job, monkeypatch) for job in stuck]
    request = Request("b", constraint=Regex("[a-z]{9}"))
    expected = alone(request).text
    assert engine.generate(**vars(request)).text == expected and started[0].wait(30)
    work = [job.slow_work for job in stuck]
    for job in reversed(stuck):
        engine.cancel(job)
    assert not any(thread.is_alive() for thread in work) and {job.result.finish_reason for job in stuck} == {
        "cancelled"
    }


def test_slow_work_rests_only_while_a_quicker_request_runs(engine, monkeypatch):
    monkeypatch.setattr(slow, "PATIENCE", 0.01)
    stuck = engine.submit(Request("a", constraint=Regex("[a-z]+")))
    endless_mask(stuck, monkeypatch)
    while stuck.slow_seconds < slow.PATIENCE:
        engine.step()
    quick = engine.submit(Request("b", max_tokens=50, **ENDLESS))
    for expected in (True, False):
        engine.step()
        engine.step()
        assert (stuck.rest > 0, quick.rest) == (expected, 0)
        engine.cancel(quick)
    engine.close()


def test_an_engine_that_is_dropped_during_a_slow_mask_leaves_nothing(folder, monkeypatch):
    engine = minigen.load(folder)
    job = engine.submit(Request("a", constraint=Regex("[a-z]+")))
    started = endless_mask(job, monkeypatch)
    engine.step()
    assert started.wait(30)
    worker, left = job.slow_work, weakref.ref(job)
    del engine, job
    gc.collect()
    worker.join(30)
    gc.collect()
    assert not worker.is_alive() and left() is None


def test_scoring_keeps_the_batch_moving(engine, monkeypatch):
    monkeypatch.setattr(engine._batch, "max_prefill_tokens", len(engine.tokenize("abc", raw=True)))  # a pass a text
    job = engine.submit(Request("a", max_tokens=99, **ENDLESS))
    engine.score("q", ["abc"] * 10)
    assert job.last.position >= 8


@pytest.mark.parametrize("steps", range(1, 8))
def test_a_cancelled_result_is_what_was_streamed(steps, folder):
    engine = scripted(folder, writes("xx the end"), drafting=False)
    job = engine.submit(Request(PROMPT, stop="e e"))
    for _ in range(steps):
        engine.step()
    engine.cancel(job)
    assert job.result.text == "".join(update.text for update in job.read()) != ""


def test_hidden_states_lead_to_the_logits_and_disturb_no_request(engine, alone):
    request, tokens, model = Request("a", max_tokens=30, **ENDLESS), list(range(2, 40)), engine._batch.model
    job = engine.submit(request)
    engine.step()
    engine._batch.max_prefill_tokens = 7
    states = engine.hidden_states(tokens)
    assert [(state.shape, state.dtype) for state in states] == [((38, 64), mx.float32)] * 3
    assert mx.array_equal(states[0], model.embed(mx.array(tokens)))
    assert mx.allclose(model.lm_head(model.rms_norm(states[-1], model.norm)), engine.logits(tokens), atol=TOLERANCE)
    assert finish(engine, job)[0].tokens == alone(request).tokens
    with pytest.raises(RequestError, match="tokens"):
        engine.hidden_states([5] * 3000)
