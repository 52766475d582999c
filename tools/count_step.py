"""What one decode step asks of a GPU, for minigen and mlx-lm, counted on any machine from the outside.

    python tools/count_step.py --batch 1 8 32 --context 64 11000 [--ops] [--json out.json]

It measures on the thread that runs the model, through wrappers on mlx.core. The model is random and 4-bit, with
Llama 3.1 8B's depth, heads and vocabulary, and thin widths.

Unless --real is given, MLX is made to look like Metal: `mx.default_device()` says GPU, and each operation that is
one kernel there (norms, rope, attention, quantized products) becomes ONE placeholder node that computes nothing. So the
graph has Metal's shape and the answers mean nothing. With --real nothing is faked: use that on a real GPU.

    nodes     graph primitives sent to the device in a step, views included (each costs host time)
    launches  those that are kernels on Metal: views are 0, a concatenation is one for each input, and sorts and long
              attention take the passes that an M-series Max takes. A reshape that has to copy is missed.
    submits   calls that hand the device new work
    waits     blocking read-backs; `drains` are the ones that leave the device with nothing queued
    host      that thread's CPU ms in a step, outside eval and async_eval (graph building and bookkeeping)
    idle      the part of `host` between a drain and the next submit: the device is certainly idle then
    encode    that thread's CPU ms inside eval and async_eval: this back end's own, so only a hint for Metal

With --context 0, the rows have mixed lengths, from 60 to 1,100 tokens.

Reads through the buffer protocol (bytes(a), memoryview(a), numpy) are not seen. Counts are medians, and times
the best, over steps.
"""

import argparse
import collections
import copy
import functools
import io
import itertools
import json
import math
import random
import re
import statistics
import tempfile
import time
import weakref
from pathlib import Path

import minigen  # before MLX, so that it can preload BLAS

# isort: split
import mlx.core as mx

VIEWS = {
    "AsStrided",
    "Broadcast",
    "BroadcastAxes",
    "Copy",
    "CustomTransforms",
    "Depends",
    "ExpandDims",
    "Flatten",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "StopGradient",
    "Transpose",
    "Unflatten",
    "View",
}
COUNTS, TIMES = ["nodes", "launches", "submits", "waits", "drains"], ["host", "idle", "encode"]
VOCAB, EOS = 128_256, 128_009
SCHEMA = {"type": "object", "properties": {"text": {"type": "string", "minLength": 1500}}, "required": ["text"]}
MIXED_LENGTHS = [60, 1100, 150, 700, 300, 90, 500, 900]
PREFIXES = {}  # mlx-lm's cache for all but the end of each prompt
TAGS = {}  # "name*launches" -> a constant; a Depends node that has it as an input stands for that kernel


def write_model(folder, layers, head_dim, hidden=64, inner=128):
    config = {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": head_dim,
        "vocab_size": VOCAB,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": False,
        "eos_token_id": EOS,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        "quantization": {"group_size": 64, "bits": 4},
    }
    matrices = {"model.embed_tokens": (VOCAB, hidden, 1.0), "lm_head": (VOCAB, hidden, 6 / hidden**0.5)}
    weights = {"model.norm.weight": mx.ones(hidden, mx.bfloat16)}
    for layer in (f"model.layers.{n}" for n in range(layers)):
        q, kv = 32 * head_dim, 8 * head_dim
        for name, shape in {"q": (q, hidden), "k": (kv, hidden), "v": (kv, hidden), "o": (hidden, q)}.items():
            matrices[f"{layer}.self_attn.{name}_proj"] = (*shape, 0.01)
        for name, shape in {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}.items():
            matrices[f"{layer}.mlp.{name}_proj"] = (*shape, 0.01)
        for name in ("input_layernorm", "post_attention_layernorm"):
            weights[f"{layer}.{name}.weight"] = mx.ones(hidden, mx.bfloat16)
    mx.random.seed(0)
    for name, (rows, columns, scale) in matrices.items():
        matrix = (mx.random.normal((rows, columns)) * scale).astype(mx.bfloat16)
        weights |= {f"{name}.{part}": a for part, a in zip(("weight", "scales", "biases"), mx.quantize(matrix, 64, 4))}
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    pieces, rng = dict.fromkeys([*map(chr, plain), *map(chr, range(256, 324))]), random.Random(0)
    while len(pieces) < 128_000:
        pieces["Ġ" * rng.randrange(2) + "".join(rng.choices("etaoinshrdlucmfwyp", k=rng.randint(2, 8)))] = None
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    tokenizer = {
        "version": "1.0",
        "normalizer": None,
        "pre_tokenizer": level,
        "decoder": level,
        "post_processor": None,
        "added_tokens": [dict(id=n, content=f"<|{n}|>", special=True, **flags) for n in range(128_000, VOCAB)],
        "model": {"type": "BPE", "vocab": {p: n for n, p in enumerate(pieces)}, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(config))


def tag(out, name, launches=1, *inputs):
    key = f"{name}*{launches}"
    if key not in TAGS:
        TAGS[key] = mx.array([len(TAGS), 0])
    return mx.depends(out, [x for x in inputs if type(x) is mx.array] + [TAGS[key]])


def pretend_metal():
    class Gpu:
        type = mx.gpu

        def __eq__(self, other):
            return isinstance(other, Gpu) or other == mx.gpu

    def on_cpu(real):
        return lambda *a: real(*(mx.cpu if isinstance(x, Gpu) or x is mx.gpu else x for x in a))

    for name in ["new_stream", "default_stream", "new_thread_local_stream", "new_thread_unsafe_stream", "stream"]:
        setattr(mx, name, on_cpu(getattr(mx, name)))
    mx.default_device, mx.metal.is_available = Gpu, lambda: True
    mx.device_info = lambda *_: {
        "device_name": "pretend",
        "architecture": "applegpu_g16s",
        "memory_size": 64 << 30,
        "max_recommended_working_set_size": 48 << 30,
        "max_buffer_length": 36 << 30,
    }
    mx.fast.rms_norm = lambda x, weight, eps, **_: tag(x, "RMSNorm", 1, weight)
    mx.fast.rope = lambda x, dims, offset=0, **_: tag(x, "RoPE", 1, offset)
    mx.fast.scaled_dot_product_attention = lambda q, k, v, mask=None, **_: tag(
        q, "Attention", 2 if q.shape[2] <= 8 and k.shape[2] >= 1024 else 1, k, v, mask
    )
    # Matrix products are skipped too. Logits are noise, about as peaked as a real model's; all else is zero.
    noise = (mx.random.normal((40 * VOCAB,), key=mx.random.key(1)) * 6).astype(mx.bfloat16)
    mx.eval(noise)  # on this thread, as the engine's cannot use this stream
    dequantize, evaluate, ready = mx.dequantize, mx.eval, {}

    def stand_in(shape):
        if shape not in ready:
            size = math.prod(shape)
            if shape[-1] == VOCAB and size <= 32 * VOCAB:
                ready[shape] = [noise[at : at + size].reshape(shape) for at in random.sample(range(8 * VOCAB), 200)]
            else:
                ready[shape] = [mx.broadcast_to(mx.array(0, mx.bfloat16), shape)]
            evaluate(ready[shape])
        return random.choice(ready[shape]) if len(ready[shape]) > 1 else ready[shape][0]

    mx.dequantize = lambda w, *parts, **k: tag(stand_in(dequantize(w, *parts, **k).shape), "Dequantize", 1, w, *parts)
    mx.quantized_matmul = lambda x, w, *_, **k: tag(stand_in((*x.shape[:-1], w.shape[0])), "QuantizedMatmul", 1, x)

    def sorting(real):  # Metal sorts blocks of 2,048, merges them in rounds of two kernels, and copies
        def wrapped(x, *a, **k):
            rounds = math.ceil(math.log2(-(-x.shape[k.get("axis", -1)] // 2048)))
            return tag(real(x, *a, **k), "SortPasses", 2 * rounds + 1) if rounds else real(x, *a, **k)

        return wrapped

    for name in ("sort", "argsort", "partition", "argpartition", "topk"):
        setattr(mx, name, sorting(getattr(mx, name)))


def leaves(tree):
    if isinstance(tree, mx.array):
        return [tree]
    items = tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list | tuple) else ()
    return [leaf for item in items for leaf in leaves(item)]


def census(arrays):
    """(nodes, launches by kind) of the part of a graph that has not been sent to the device."""
    dot = io.StringIO()
    mx.export_to_dot(dot, *arrays, **TAGS)
    nodes, launches = 0, collections.Counter()
    for name, edges in re.findall(r'\[label ="(\w+)".*\n((?:".*" -> \d+\n)*)', dot.getvalue()):
        found = re.search(r'"(\w+)\*(\d+)"', edges) if name == "Depends" else None
        nodes += not (found and found[1] == "SortPasses")
        if found:
            launches[found[1]] += int(found[2])
        elif name not in VIEWS:
            launches["Compiled" if name.startswith("Compiled") else name] += (
                edges.count("\n") if name == "Concatenate" else 2 if name == "Pad" else 1
            )
    return nodes, launches


class Meter:
    """Wraps every call that sends work or waits for it. The device runs in order, so serial numbers tell its queue."""

    def __init__(self):
        self.counting, self.sent, self.done, self.serials = False, 0, 0, {}
        self.begin()
        mx.eval, mx.async_eval = self.wrap(mx.eval, True), self.wrap(mx.async_eval, False)
        for name in ("item", "tolist", "__bool__", "__int__", "__float__"):
            setattr(mx.array, name, self.wrap(getattr(mx.array, name), True))
        mx.synchronize = self.wrap(mx.synchronize, True, everything=True)

    def begin(self):
        self.totals, self.ops, self.clock = collections.Counter(), collections.Counter(), time.thread_time()

    def lap(self):
        ms = (time.thread_time() - self.clock) * 1e3
        self.totals.update(host=ms, idle=ms * (self.done == self.sent))

    def wrap(self, real, blocks, everything=False):
        def wrapped(*arguments):
            self.lap()
            arrays = leaves(arguments)
            nodes, launches = census(arrays) if arrays and (self.counting or blocks) else (len(arrays), {})
            self.totals.update(nodes=nodes, launches=sum(launches.values()), submits=nodes > 0)
            self.ops.update(launches)
            if nodes:
                self.sent += 1
                for array in arrays:
                    forget = functools.partial(self.serials.pop, id(array))
                    self.serials[id(array)] = self.sent, weakref.ref(array, forget)
            last = self.sent if everything else max((self.serials.get(id(a), (0,))[0] for a in arrays), default=0)
            if blocks and last > self.done:
                self.done = last
                self.totals.update(waits=1, drains=last == self.sent)
            start = time.thread_time()
            try:
                return real(*arguments)
            finally:
                self.clock = time.thread_time()
                self.totals["encode"] += (self.clock - start) * 1e3

        return wrapped

    def measure(self, step, steps):
        """Steps are first counted and then timed, as counting disturbs the clock."""
        result = {}
        for names, count in (COUNTS, 3), (TIMES, steps):
            self.counting, samples = names is COUNTS, []
            for _ in range(count):
                self.begin()
                step()
                self.lap()
                samples.append((self.totals, self.ops))
            pick = statistics.median if self.counting else min
            result |= {name: round(pick(t[name] for t, _ in samples), 2) for name in names}
            result.setdefault("ops", dict(sorted(samples, key=lambda s: s[0]["launches"])[count // 2][1].most_common()))
        return result


def prompts(batch, context):
    if not context:
        lengths = itertools.islice(itertools.cycle(MIXED_LENGTHS), batch)
        return [random.Random(row).choices(range(256, 128_000), k=length) for row, length in enumerate(lengths)]
    rng = random.Random(1)  # the rows share all but their ends, so that a long prompt is computed once
    shared = [rng.randrange(256, 128_000) for _ in range(context - 8)]
    return [shared + [rng.randrange(256, 128_000) for _ in range(8)] for _ in range(batch)]


def run_minigen(engine, meter, batch, context, sampled, constrained, steps):
    options = {"temperature": 0.8, "top_p": 0.9} if sampled else {}
    constraint = minigen.JsonSchema(SCHEMA) if constrained else None
    if context > 1024:  # leaves the prefix in the engine's cache
        first = engine.submit(minigen.Request(prompts(1, context)[0], max_tokens=1))
        while first.result is None:
            engine.step()
    jobs = [
        engine.submit(minigen.Request(prompt, max_tokens=2000, seed=n, constraint=constraint, **options))
        for n, prompt in enumerate(prompts(batch, context))
    ]
    for _ in range(4 + batch * min(context or 1024, 1024) // 1024 + 10 * constrained):
        engine.step()
    result = engine._thread.call(lambda: meter.measure(engine.step, steps))
    assert all(job.result is None for job in jobs), [job.result for job in jobs]
    for job in jobs:
        engine.cancel(job)
    assert min(len(job.result.tokens) for job in jobs) >= steps + 3, "some rows were not decoding yet"
    return result


def run_mlx_lm(model, meter, batch, context, sampled, constrained, steps):
    from mlx_lm.generate import BatchGenerator, generate_step
    from mlx_lm.models.cache import make_prompt_cache
    from mlx_lm.sample_utils import make_sampler

    allowed, rows = mx.array(memoryview(b"\1" * 128_000 + b"\0" * 256).cast("?")), prompts(batch, context)

    def mask(tokens, logits):  # the least that any constraint does: read the last token, apply a mask that cost nothing
        tokens[-1].item()
        return mx.where(allowed, logits, -mx.inf)

    for prefix in {tuple(row[:-8]) for row in rows} - PREFIXES.keys():
        PREFIXES[prefix] = make_prompt_cache(model)
        for start in range(0, len(prefix), 2048):
            model(mx.array([prefix[start : start + 2048]]), cache=PREFIXES[prefix])
            mx.eval([layer.state for layer in PREFIXES[prefix]])
    caches = [copy.deepcopy(PREFIXES[tuple(row[:-8])]) for row in rows]
    options = {
        "max_tokens": 2000,
        "sampler": make_sampler(0.8, 0.9) if sampled else None,
        "logits_processors": [mask] if constrained else None,
    }
    if batch == 1:
        step = generate_step(mx.array(rows[0][-8:]), model, prompt_cache=caches.pop(), **options).__next__
    else:
        generator = BatchGenerator(model, completion_batch_size=batch, prefill_batch_size=batch, **options)
        generator.insert([row[-8:] for row in rows], caches=caches)
        step = generator.next
    del caches
    for _ in range(4):
        step()
    return meter.measure(step, steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engines", nargs="+", default=["minigen", "mlx-lm"], choices=["minigen", "mlx-lm"])
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 8, 32])
    parser.add_argument("--context", nargs="+", type=int, default=[64, 0])
    parser.add_argument("--modes", nargs="+", default=["greedy", "top_p", "greedy+json", "top_p+json"])
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--head-dim", type=int, default=2, help="use 128 with --real, or attention is not fused")
    parser.add_argument("--steps", type=int, default=9)
    parser.add_argument("--drafting", action="store_true")
    parser.add_argument("--real", action="store_true", help="fake nothing")
    parser.add_argument("--ops", action="store_true", help="list the launches by kind")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    folder = Path(tempfile.gettempdir()) / f"count-step-{args.layers}-{args.head_dim}"
    if not (folder / "config.json").exists():
        folder.mkdir(exist_ok=True)
        write_model(folder, args.layers, args.head_dim)
    random.seed(0)
    if not args.real:
        pretend_metal()
    meter, results, columns = Meter(), [], COUNTS + TIMES
    print(f"{'engine':8}{'context':>8}{'batch':>6} {'mode':12}" + "".join(f"{name:>9}" for name in columns))
    for name in args.engines:
        if name == "minigen":
            run, loaded = run_minigen, minigen.load(folder, max_batch=max(args.batch), drafting=args.drafting)
        else:
            from mlx_lm.utils import load_model

            run, loaded = run_mlx_lm, load_model(folder)[0]
        for context, batch, mode in ((c, b, m) for c in args.context for b in args.batch for m in args.modes):
            result = run(loaded, meter, batch, context, "top_p" in mode, "json" in mode, args.steps)
            results.append({"engine": name, "context": context, "batch": batch, "mode": mode} | result)
            print(f"{name:8}{context:8}{batch:6} {mode:12}" + "".join(f"{result[c]:9g}" for c in columns), flush=True)
            if args.ops:
                print("    ", result["ops"])
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
