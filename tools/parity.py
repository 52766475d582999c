"""Compare minigen with mlx-lm on one model, in float32: a prompt's logits, and the greedy tokens after it.

    python tools/parity.py MODEL [--tokens 64] [--prompt TEXT]

Both get the same token ids. mlx-lm ignores `rope_parameters` for Llama and Qwen2, and Mistral's `sliding_window`,
so on such configs a difference is expected.
"""

import argparse
import os
import sys

os.environ.setdefault("MLX_ENABLE_TF32", "0")

import peer

# isort: split
import mlx.core as mx

import minigen


def compare(engine, model, prompt, count):
    """The largest difference in the prompt's logits, the largest logit, and each side's greedy tokens."""
    reference = peer.load(model, mx.float32)
    expected = reference(mx.array([prompt]))[0]
    theirs = list(peer.tokens(reference, prompt, count, engine.vocabulary.eos_ids))
    ours = engine.generate(prompt, max_tokens=count).tokens
    return mx.abs(engine.logits(prompt) - expected).max().item(), mx.abs(expected).max().item(), ours, theirs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--prompt", default="Write a long story about a lighthouse keeper.")
    arguments = parser.parse_args()
    try:
        engine = minigen.load(arguments.model, dtype="float32")
    except minigen.MinigenError as error:
        sys.exit(str(error))
    prompt = engine.tokenize(arguments.prompt)
    difference, scale, ours, theirs = compare(engine, arguments.model, prompt, arguments.tokens)
    print(f"logits over {len(prompt)} prompt tokens: largest difference {difference:.2e}, largest value {scale:.1f}")
    print(f"greedy tokens: the same {len(ours)}" if ours == theirs else f"greedy tokens differ:\n{ours}\n{theirs}")
    sys.exit(ours != theirs or difference > 1e-4 * max(scale, 1))


if __name__ == "__main__":
    main()
