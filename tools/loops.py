"""Three prompts on which a small model loops, under minigen and under mlx-lm with llguidance.

    python tools/loops.py [MODEL] [--max-tokens 1000]

An item is "true" if it is one of the names that the prompt gives.
"""

import argparse
import itertools
import json
import re
from pathlib import Path

import peer

# isort: split
import minigen

DOCUMENT = (Path(__file__).parent / "directory.md").read_text()
PARTNERS = ["Methodist Hospital", "Mercy Hospital", "Boston Medical Center", "Denver Medical Center", "Lakeside Clinic"]
PROMPTS = {
    "Houston": ("List 50 hospitals in Houston.", []),
    "Directory": (
        DOCUMENT + "\nList all the associations mentioned in the document above.",
        re.findall(r"\*\*(.*?)\*\*", DOCUMENT),
    ),
    "Partners": (
        f"Our partners are {', '.join(PARTNERS[:-1])} and {PARTNERS[-1]}.\n\n"
        "List all the hospitals mentioned in the text above.",
        PARTNERS,
    ),
}
SETTINGS = {"greedy": {}, "repetition_penalty=1.1": {"repetition_penalty": 1.1}}


def schema(unique):
    results = {"type": "array", "items": {"type": "string"}} | ({"uniqueItems": True} if unique else {})
    return {
        "type": "object",
        "properties": {"results": results},
        "required": ["results"],
        "additionalProperties": False,
    }


def ours(engine, prompt, truth, unique, **options):
    result = engine.generate(prompt, constraint=minigen.JsonSchema(schema(unique)), **options)
    items = result.value["results"]
    counts = f"{len(items)} items, {len(set(items))} distinct, {len(set(items) & set(truth))} true"
    return f"{counts}, {result.steps} passes, {result.finish_reason}: {json.dumps(items)[:400]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=1000)
    parser.add_argument("--alone", action="store_true", help="only minigen, and without a penalty")
    arguments = parser.parse_args()
    engine, budget = minigen.load(arguments.model), arguments.max_tokens
    eos_ids = engine.vocabulary.eos_ids
    reference, masks = (
        peer.load(arguments.model, engine._batch.model.norm.dtype),
        peer.SchemaMask(arguments.model, eos_ids),
    )
    settings = {"greedy": {}} if arguments.alone else SETTINGS
    for name, (prompt, truth) in PROMPTS.items():
        for unique, (setting, options) in itertools.product([False, True], settings.items()):
            outcome = ours(engine, prompt, truth, unique, max_tokens=budget, **options)
            print(name, setting, "uniqueItems" * unique, "|", outcome, flush=True)
        if arguments.alone:
            continue
        processors = [masks.processor(schema(False))]
        tokens = list(peer.tokens(reference, engine.tokenize(prompt), budget, eos_ids, logits_processors=processors))
        text = b"".join(engine.vocabulary.tokens[token] for token in tokens).decode(errors="replace")
        print(name, "mlx-lm |", len(tokens), "tokens,", "cut off" if len(tokens) == budget else repr(text), flush=True)


if __name__ == "__main__":
    main()
