"""Measure minigen beside mlx-lm (with llguidance for masks) and llama.cpp, on any model and back end.

    python tools/bench.py [MODEL] [--rounds 5] [--only prose,prefill]

The two sides take turns, and a row shows each side's median and the median of the rounds' ratios. Both get the same
token ids, dtype and BLAS, except in the "installed" rows. The "long" rows use a random checkpoint of their own.
The "llama" rows run llama.cpp's server on the CPU, with the better of its plain and its n-gram decoding. In the
"quantized" rows, each side gets the model in its own 4-bit format.
"""

import argparse
import importlib.metadata
import json
import os
import platform
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import peer

# isort: split
import mlx.core as mx
import mlx_lm
import tiny
from mlx_lm.generate import BatchGenerator

import minigen

DOCUMENT = (Path(__file__).parent / "directory.md").read_text()
ENTRY = {"name": {"type": "string"}, "address": {"type": "string"}}
ENTRY = {"type": "object", "properties": ENTRY, "required": list(ENTRY), "additionalProperties": False}
DIRECTORY = {"associations": {"type": "array", "items": ENTRY}}
DIRECTORY = {"type": "object", "properties": DIRECTORY, "required": list(DIRECTORY), "additionalProperties": False}
EXTRACT = DOCUMENT + "\nList the name and address of every association in the document above, as JSON."
TOPICS = ["a lighthouse keeper", "a desert fox", "a chess match", "the first snow", "a lost key", "an old train"]
TOPICS += ["a night market", "a paper boat"]
STEPS = 24
# Llama 3.1 8B with a sixteenth of the width and an eighth of the layers.
SCALED_LLAMA = {"hidden_size": 256, "intermediate_size": 896, "num_hidden_layers": 4, "vocab_size": 8016}
SCALED_LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 1, "max_position_embeddings": 131072}
SCALED_LLAMA |= {"rope_theta": 5e5, "quantization": {"group_size": 64, "bits": 4}}
SCALED_LLAMA["rope_scaling"] = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 8192}

# These run in a new process, with default settings, and print [prompt seconds, seconds a token, peak bytes].
ALONE = """
import json, sys, time
{imports}
import mlx.core as mx
model, prompt, count = sys.argv[1], json.load(sys.stdin), int(sys.argv[2])
{setup}
list(tokens(prompt[:2], 2))
started = time.perf_counter()
times = [time.perf_counter() for _ in tokens(prompt, count)]
print(json.dumps([times[0] - started, (times[-1] - times[0]) / (len(times) - 1), mx.get_peak_memory()]))
"""
MINIGEN_ALONE = """
engine = minigen.load(model)
def tokens(prompt, count):
    never_end = dict.fromkeys(engine.vocabulary.eos_ids, -1e9)
    job = engine.submit(minigen.Request(prompt, max_tokens=count, logit_bias=never_end))
    for number in range(count):
        while job.last.position <= number:
            engine.step()
        yield
"""
PEER_ALONE = """
from pathlib import Path
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_model
model, _ = load_model(Path(model))
tokens = lambda prompt, count: generate_step(mx.array(prompt), model, max_tokens=count)
"""


def run_alone(ours, folder, prompt, count, same_blas=False):
    script = ALONE.format(imports="import minigen" * (ours or same_blas), setup=MINIGEN_ALONE if ours else PEER_ALONE)
    command = [sys.executable, "-c", script, str(folder), str(count)]
    return json.loads(
        subprocess.run(command, input=json.dumps(prompt), stdout=subprocess.PIPE, text=True, check=True).stdout
    )


def timed(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


class Bench:
    def __init__(self, model, rounds):
        self.model, self.rounds = model, rounds
        self.engine = minigen.load(model, prefix_cache_bytes=0)
        self.eos_ids = self.engine.vocabulary.eos_ids
        self.peer = peer.load(model, self.engine._batch.model.norm.dtype)
        self.engine.generate("Warm up.", max_tokens=4)
        list(peer.tokens(self.peer, self.chat("Warm up."), 4))

    def chat(self, text):
        return self.engine.tokenize(text)

    def stories(self, lengths):
        """Prompts of exact lengths: a request for a story, after as much of the document as it takes."""
        filler = self.engine.tokenize(DOCUMENT * 12, raw=True)
        asks = [self.chat(f"Write a long story about {topic}.") for topic in TOPICS]
        return [
            (filler[index : index + length] + ask)[-length:] for index, (ask, length) in enumerate(zip(asks, lengths))
        ]

    def row(self, work, unit, ours, theirs, rounds=None):
        """Each side is a function that gives one figure."""
        pairs = []
        for number in range(rounds or self.rounds):
            pairs.append((ours(), theirs()) if number % 2 else (theirs(), ours())[::-1])
        self.show(work, unit, pairs)

    @staticmethod
    def show(work, unit, pairs):
        ours, theirs = map(statistics.median, zip(*pairs))
        ratios = sorted(mine / other for mine, other in pairs)
        spread = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(f"| {work} | {unit} | {ours:.4g} | {theirs:.4g} | {spread} |", flush=True)

    def our_rate(self, prompt, engine=None, **options):
        """Tokens a second after the first pass."""
        engine = engine or self.engine
        job = engine.submit(minigen.Request(prompt, **options))
        while not job.last.position and job.result is None:
            engine.step()
        early, seconds = job.last.position, timed(lambda: engine._wait_for(job))
        return (len(job.result.tokens) - early) / seconds

    def their_rate(self, prompt, max_tokens, **options):
        times = [time.perf_counter() for _ in peer.tokens(self.peer, prompt, max_tokens, self.eos_ids, **options)]
        mx.synchronize()
        return (len(times) - 1) / (times[-1] - times[0])

    def extraction(self):
        prompt, masks = self.chat(EXTRACT), peer.SchemaMask(self.model, self.eos_ids)
        constraint = minigen.JsonSchema(DIRECTORY)
        result = self.engine.generate(prompt, constraint=constraint)
        self.row(
            f"Extraction as JSON ({len(result.tokens)} tokens in {result.steps} passes, {result.finish_reason})",
            "tokens/s",
            lambda: self.our_rate(prompt, constraint=constraint),
            lambda: self.their_rate(prompt, 512, logits_processors=[masks.processor(DIRECTORY)]),
        )

    def prose(self):
        ours, theirs = (
            iter([self.chat(f"Write a long story about {topic}.") for topic in TOPICS * self.rounds]) for _ in "ab"
        )
        self.row(
            "Free prose",
            "tokens/s",
            lambda: self.our_rate(next(ours), max_tokens=96),
            lambda: self.their_rate(next(theirs), 96),
        )

    def prefill(self):
        [prompt] = self.stories([2000])
        self.row(
            "Prefill of 2,000 tokens",
            "tokens/s",
            lambda: 2000 / timed(lambda: self.engine.generate(prompt, max_tokens=1)),
            lambda: 2000 / self.their_first_token(prompt),
        )

    def their_first_token(self, prompt):
        seconds = timed(lambda: next(peer.tokens(self.peer, prompt, 1)))
        mx.synchronize()
        return seconds

    def started(self, engine, prompts, options):
        """An engine's step function, with all of these prompts read and their answers under way."""
        endless = {"max_tokens": 1024, "logit_bias": dict.fromkeys(self.eos_ids, -1e9)}
        jobs = [engine.submit(minigen.Request(prompt, **endless | own)) for prompt, own in zip(prompts, options)]
        while not all(job.last.position for job in jobs):
            engine.step()
        return jobs

    def batch(self, work, lengths):
        """Drafting is off, so that both sides make one token a row in each step."""
        prompts, engine = self.stories(lengths), minigen.load(self.model, drafting=False)
        self.started(engine, prompts, [{}] * 8)
        generator = BatchGenerator(self.peer, max_tokens=1024, prefill_batch_size=1)
        generator.insert(prompts)
        while len(generator.next_generated()) < 8:
            pass

        def rate(step):
            step()
            seconds = timed(lambda: [step() for _ in range(STEPS)])
            mx.synchronize(generator.stream)
            return 8 * STEPS / seconds

        self.row(work, "tokens/s", lambda: rate(engine.step), lambda: rate(generator.next_generated))
        generator.close()

    def equal(self):
        self.batch("Decode of 8 requests of 128 tokens", [128] * 8)

    def mixed(self):
        self.batch("Decode of 7 requests of 128 tokens and one of 2,048", [128] * 7 + [2048])

    def llama(self):
        with tempfile.TemporaryDirectory() as folder:
            peer.write_gguf(peer.folder_of(self.model), path := Path(folder) / "model.gguf")
            with peer.llama_server(path) as plain, peer.llama_server(path, "--spec-type", "ngram-simple") as drafting:
                self.beside_llama(plain, drafting)

    def quantized(self):
        story, document = self.chat(f"Write a long story about {TOPICS[0]}."), self.chat(EXTRACT)
        with tempfile.TemporaryDirectory() as folder:
            whole, packed, converted = (Path(folder) / name for name in ("whole.gguf", "packed.gguf", "mlx"))
            peer.write_gguf(peer.folder_of(self.model), whole)
            subprocess.run(["llama-quantize", whole, packed, "Q4_0"], check=True, capture_output=True)
            mlx_lm.convert(str(peer.folder_of(self.model)), str(converted), quantize=True, q_bits=4)
            drafting, plain = (minigen.load(converted, prefix_cache_bytes=0, drafting=on) for on in (True, False))
            with peer.llama_server(packed) as theirs:
                for work, prompt, count, schema in [
                    ("prose", story, 48, None),
                    ("extraction", document, 96, DIRECTORY),
                ]:
                    fields = {"prompt": prompt, "n_predict": count} | ({"json_schema": schema} if schema else {})
                    rounds = []
                    for _ in range(self.rounds):
                        ours = [
                            self.our_rate(prompt, each, max_tokens=count, constraint=schema, stop_loops=False)
                            for each in (drafting, plain)
                        ]
                        rounds.append([*ours, theirs(**fields)["timings"]["predicted_per_second"]])
                    self.show(f"4 bits, llama.cpp: {work}", "tokens/s", [rates[::2] for rates in rounds])
                    self.show(f"4 bits, against no drafts: {work}", "tokens/s", [rates[:2] for rates in rounds])

    def beside_llama(self, plain, drafting):
        def best_rate(prompt, **fields):
            return max(side(prompt=prompt, **fields)["timings"]["predicted_per_second"] for side in (plain, drafting))

        story, document = self.chat(f"Write a long story about {TOPICS[0]}."), self.chat(EXTRACT)
        ours = self.engine.generate(story, max_tokens=8).tokens
        assert plain(prompt=story, n_predict=8)["tokens"] == ours, "llama.cpp has other weights"
        self.row(
            "llama.cpp: prose",
            "tokens/s",
            lambda: self.our_rate(story, max_tokens=96),
            lambda: best_rate(story, n_predict=96),
        )
        self.row(
            "llama.cpp: extraction as JSON",
            "tokens/s",
            lambda: self.our_rate(document, constraint=DIRECTORY),
            lambda: best_rate(document, n_predict=512, json_schema=DIRECTORY),
        )
        self.row(
            f"llama.cpp: prefill of {len(document)} tokens",
            "tokens/s",
            lambda: len(document) / timed(lambda: self.engine.generate(document, max_tokens=1)),
            lambda: plain(prompt=document, n_predict=1)["timings"]["prompt_per_second"],
        )
        prompts, engine = self.stories([128] * 8), minigen.load(self.model, drafting=False)

        def our_rows():
            jobs = self.started(engine, prompts, [{}] * 8)
            seconds = timed(lambda: [engine.step() for _ in range(STEPS)])
            for job in jobs:
                engine.cancel(job)
            return 8 * STEPS / seconds

        def their_rows():
            """The row that began last has the others beside it throughout, and waits for no prompt."""
            replies = plain(prompt=prompts, n_predict=STEPS + 1, ignore_eos=True)
            return 8 * max(reply["timings"]["predicted_per_second"] for reply in replies)

        self.row("llama.cpp: decode of 8 requests", "tokens/s", our_rows, their_rows)

    def overhead(self, work, options):
        """Two engines on the same weights take single steps in turn."""
        engines = [minigen.load(self.model, drafting=False) for _ in "ab"]
        engines[1]._batch.model = engines[0]._batch.model
        jobs = [
            job
            for engine, own in zip(engines, [options, [{}] * 8])
            for job in self.started(engine, self.stories([128] * 8), own)
        ]
        pairs = []
        for _ in range(self.rounds):
            steps = [[1000 * timed(engine.step) for engine in engines] for _ in range(STEPS)]
            pairs.append(tuple(map(statistics.mean, zip(*steps))))
        assert not any(job.result for job in jobs), "a row ended early"
        self.show(work, "ms", pairs)

    def masks(self):
        schema = minigen.JsonSchema({"type": "array", "items": ENTRY, "minItems": 30})
        self.overhead(
            "A step of 8 rows, half under schemas, against none", [{"constraint": schema, "stop_loops": False}, {}] * 4
        )

    def sampling(self):
        self.overhead("A step of 8 rows with top-p 0.9, against greedy", [{"top_p": 0.9, "seed": n} for n in range(8)])

    def prefix(self):
        [document], pairs = self.stories([2000]), []
        for _ in range(min(self.rounds, 3)):
            engine = minigen.load(self.model)
            prompts = [
                document + self.chat(question)[-16:] for question in ("Who keeps bees?", "Where is the old mill?")
            ]
            pairs.append([timed(lambda e=engine, p=prompt: e.generate(p, max_tokens=1)) for prompt in prompts])
        self.show("First token on a 2,000-token document: first question against second", "s", pairs)

    def installed(self):
        folder, [prompt] = peer.folder_of(self.model), self.stories([256])
        runs = [[run_alone(ours, folder, prompt, 32) for ours in (True, False)] for _ in range(min(self.rounds, 3))]
        self.show("As installed: prefill of 256 tokens", "tokens/s", [[256 / side[0] for side in run] for run in runs])
        self.show("As installed: decode", "tokens/s", [[1 / side[1] for side in run] for run in runs])

    def long(self):
        with tempfile.TemporaryDirectory() as folder:
            tiny.write_model(
                folder, tiny.tokenizer_json(size=8016), dtype=self.engine._batch.model.norm.dtype, **SCALED_LLAMA
            )
            for length in (1138, 11380):
                prompt = random.Random(0).choices(range(2, 8016), k=length)
                runs = [run_alone(ours, folder, prompt, 8, same_blas=True) for ours in (True, False)]
                self.show(f"Scaled 4-bit Llama 3.1, {length:,} tokens: first token", "s", [[run[0] for run in runs]])
                self.show(
                    f"Scaled 4-bit Llama 3.1, {length:,} tokens: peak memory", "MB", [[run[2] / 1e6 for run in runs]]
                )


WORKS = ["extraction", "prose", "prefill", "equal", "mixed", "masks", "sampling", "prefix", "installed", "long"]
WORKS += ["llama", "quantized"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default=",".join(WORKS), help="default: %(default)s")
    arguments = parser.parse_args()
    bench = Bench(arguments.model, arguments.rounds)
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("mlx", "mlx-lm", "llguidance"))
    print(
        arguments.model, bench.engine._batch.model.norm.dtype, mx.default_device(), mx.device_info().get("device_name")
    )
    print(platform.system(), f"with {os.cpu_count()} cores, Python {platform.python_version()}, {versions}\n")
    print("| Work | Unit | minigen | Other | Ratio (range) |\n|---|---|---|---|---|")
    for work in arguments.only.split(","):
        getattr(bench, work)()


if __name__ == "__main__":
    main()
