"""Whether the host's cost stays flat as an answer, an array or the queue grows, what tools add to prose, and memory.

    python tools/growth.py [--tokenizer llama3.json] [--only answer,array,queue,tools,memory]

The model is tiny and random. Times are the CPU time of the engine's thread, which leaves out the device's own work:
attention does grow with the answer. The row for prose uses the clock, and a model of SmolLM2-135M's shape.
"""

import argparse
import json
import multiprocessing
import random
import re
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import minigen

# isort: split
import tiny

SMOLLM_SHAPE = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "tie_word_embeddings": True}
SMOLLM_SHAPE |= {"num_attention_heads": 9, "num_key_value_heads": 3}
GRANITE_CACHE = {"num_hidden_layers": 28, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 64}
SAMPLED = 100  # steps


def step_ms(engine, clock=time.thread_time):
    def timed():
        started = clock()
        engine.step()
        return 1000 * (clock() - started)

    return engine._thread.call(timed)


def along(folder, what, **options):
    """The cost of a token early in an answer and ten times as far on."""
    engine = minigen.load(folder)
    job = engine.submit(minigen.Request("a", max_tokens=30_000, temperature=1, seed=0, **options))
    for length in (400, 4000):
        while job.last.position < length and job.result is None:
            engine.step()
        milliseconds = sum(step_ms(engine) for _ in range(SAMPLED))
        assert job.result is None, job.result.error
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(
            f"{what}, at {length} tokens: {milliseconds / SAMPLED:.2f} ms a step, peak {megabytes:.0f} MB", flush=True
        )


def answer(folder, _):
    along(folder, "plain", logit_bias={1: -100})
    along(folder, "penalties, stop, logprobs", logit_bias={1: -100}, frequency_penalty=0.01, stop="zzz", logprobs=1)
    along(folder, "a string", constraint=minigen.JsonSchema({"type": "string", "minLength": 20_000}))


def array(folder, _):
    schema = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 9}, "minItems": 9000}
    along(folder, "an array of digits", constraint=minigen.JsonSchema(schema, whitespace="compact"))


def queue(folder, _):
    for count in (200, 2000, 20_000):
        engine = minigen.load(folder)
        jobs = [engine.submit(minigen.Request([5, 6], max_tokens=20, logit_bias={1: -100})) for _ in range(count)]
        milliseconds = statistics.mean(step_ms(engine) for _ in range(100))
        started = time.process_time()
        for job in reversed(jobs):
            engine.cancel(job)
        engine.step()
        print(f"{count} queued: {milliseconds:.2f} ms a step, {time.process_time() - started:.2f} s to cancel them all")


def tools(_, tokenizer_path):
    tokenizer = json.loads(Path(tokenizer_path).read_bytes()) if tokenizer_path else tiny.tokenizer_json(size=128_000)
    size = len({*tokenizer["model"]["vocab"].values(), *(token["id"] for token in tokenizer["added_tokens"])})
    with tempfile.TemporaryDirectory() as folder:
        settings = SMOLLM_SHAPE | {"vocab_size": size, "max_position_embeddings": 100_000, "eos_token_id": size - 1}
        engines = [minigen.load(tiny.write_model(folder, tokenizer, **settings), drafting=False)]
        engines.append(minigen.load(folder, drafting=False))
    offered = []
    for number in range(100):
        properties = {f"text_{number}": {"type": "string"}, "count": {"type": "integer", "maximum": number}}
        properties["unit"] = {"enum": ["day", "week", f"unit_{number}"]}
        parameters = {"type": "object", "properties": properties, "required": [f"text_{number}"]}
        offered.append({"type": "function", "function": {"name": f"tool_{number}", "parameters": parameters}})
    started = time.process_time()
    engines[0].cancel(engines[0].submit(minigen.Request("Hello.", constraint=minigen.Regex("a"))))
    print(f"the vocabulary's tables, once for each engine: {time.process_time() - started:.2f} s")
    for choice, own in [("auto", offered), ("required", json.loads(json.dumps(offered).replace("text_", "word_")))]:
        started = time.process_time()
        job = engines[0].submit(minigen.Request("Hello.", tools=own, tool_choice=choice))
        job.sampler_input(job.last)
        print(f"100 tools, {choice}: {time.process_time() - started:.2f} s from the request to its first mask")
        engines[0].cancel(job)

    # Both sides read the same tokens, so that their attention costs the same.
    options = {"max_tokens": 1000, "logit_bias": dict.fromkeys(engines[0].vocabulary.eos_ids, -100)}
    job = engines[0].submit(minigen.Request("Hello.", tools=offered[:1], **options))
    jobs = [job, engines[1].submit(minigen.Request(job.prompt, **options))]
    while not all(job.last.position > 2 for job in jobs):
        [engine.step() for engine in engines]
    ratios = [step_ms(engines[0], time.perf_counter) / step_ms(engines[1], time.perf_counter) for _ in range(40)]
    assert not any(job.result for job in jobs)
    print(f"a step of prose under auto, over one without tools: {statistics.median(ratios):.3f}")


def resident_gigabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


def shared_opening(folder, count, threads):
    """The peak, the prefix cache's limit, and what is resident after `close`, in GB."""
    rng, engine = random.Random(0), minigen.load(folder)
    opening = rng.choices(range(2, 300), k=280)
    prompts = [opening + rng.choices(range(2, 300), k=20) for _ in range(count)]
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda prompt: engine.generate(prompt, max_tokens=8), prompts))
    limit = engine._batch.prefixes.limit * 28 * 2 * 4 * 64 * 4 / 1e9
    engine.close()
    return resident_gigabytes("VmHWM"), limit, resident_gigabytes("VmRSS")


def memory(*_):
    """Short requests with one opening, on a model whose KV cache is as large as Granite 4.0 350M's. Linux only."""
    with tempfile.TemporaryDirectory() as folder:
        tiny.write_model(folder, **GRANITE_CACHE)
        for count, threads in [(400, 1), (400, 16), (4000, 16)]:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                peak, limit, left = process.submit(shared_opening, folder, count, threads).result()
            print(f"{count} requests from {threads} threads: peak {peak:.2f} GB, {left:.2f} GB after close", flush=True)
            if peak > (1 if count == 400 else limit + 1):
                sys.exit("That is too much memory.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", help="a tokenizer.json for the rows on tools (default: 128,000 made-up tokens)")
    parser.add_argument("--only", default="array,answer,queue,tools,memory")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tiny.write_model(folder, max_position_embeddings=40_000, num_hidden_layers=1, num_attention_heads=2)
        for work in arguments.only.split(","):
            globals()[work](folder, arguments.tokenizer)
