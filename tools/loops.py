"""Three prompts on which a small model loops, under minigen and under mlx-lm with llguidance.

    python tools/loops.py [MODEL] [--max-tokens 1000]

"Spent" counts dropped tokens too. An item is "true" if it is one of the names that the prompt gives.
"""

import argparse
import json
import re
from pathlib import Path
from unittest import mock

import peer

# isort: split
from mlx_lm.sample_utils import make_sampler

import minigen
from minigen.engine.answer import Answer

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
SETTINGS = {"greedy": {}, "top_p=0.1": {"top_p": 0.1, "seed": 0}, "repetition_penalty=1.1": {"repetition_penalty": 1.1}}


def schema(unique):
    results = {"type": "array", "items": {"type": "string"}} | ({"uniqueItems": True} if unique else {})
    return {
        "type": "object",
        "properties": {"results": results},
        "required": ["results"],
        "additionalProperties": False,
    }


def ours(engine, prompt, truth, unique, **options):
    job = engine.submit(minigen.Request(prompt, constraint=minigen.JsonSchema(schema(unique)), **options))
    result = engine._wait_for(job)
    items, spent = result.value["results"], len(result.tokens) + job.answer._dropped
    true = len(set(items) & set(truth))
    return f"{len(items)} items, {true} true, {spent} spent, {result.finish_reason}: {json.dumps(items)[:400]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=1000)
    arguments = parser.parse_args()
    engine, budget = minigen.load(arguments.model), arguments.max_tokens
    eos_ids = engine.vocabulary.eos_ids
    reference, masks = peer.load(arguments.model, engine._batch.model.dtype), peer.SchemaMask(arguments.model, eos_ids)
    for name, (prompt, truth) in PROMPTS.items():
        for unique in (False, True):
            for setting, options in SETTINGS.items():
                print(
                    name,
                    setting,
                    "uniqueItems" * unique,
                    "|",
                    ours(engine, prompt, truth, unique, max_tokens=budget, **options),
                )
        with mock.patch.object(Answer, "_close_at", return_value=False):
            print(name, "choosing again instead |", ours(engine, prompt, truth, True, max_tokens=300))
        print(name, "masking only |", ours(engine, prompt, truth, True, max_tokens=300, stop_loops=False))
        ids, _ = engine._encode(minigen.Request(prompt), None)
        for setting, sampler in {"greedy": None, "top_p=0.1": make_sampler(1.0, top_p=0.1)}.items():
            processors = [masks.processor(schema(False))]
            tokens = list(peer.tokens(reference, ids, budget, eos_ids, logits_processors=processors, sampler=sampler))
            text = b"".join(engine.vocabulary.tokens[token] for token in tokens).decode(errors="replace")
            print(
                name,
                setting,
                "mlx-lm |",
                len(tokens),
                "spent,",
                "cut off" if len(tokens) == budget else repr(text),
                flush=True,
            )


if __name__ == "__main__":
    main()
