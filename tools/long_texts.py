"""Extract from long texts: the paragraphs of directory.md, scattered through Python's own help pages.

    python tools/long_texts.py [--tokens 11000 110000]       time and memory, on a tiny random model
    python tools/long_texts.py MODEL [--tokens 0 11000]      which associations a real model finds

Each size runs in a process of its own. Memory is how far the peak rose while extracting.
"""

import argparse
import multiprocessing
import re
import resource
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import minigen

# isort: split
import tiny

DIRECTORY = (Path(__file__).parent / "directory.md").read_text()
ASSOCIATIONS = re.findall(r"\*\*(.*?)\*\*", DIRECTORY)
NAMES = {"type": "array", "items": {"type": "string"}}
SCHEMA = {"type": "object", "properties": {"associations": NAMES}, "required": ["associations"]}


def scattered(engine, tokens):
    """The directory, with about so many tokens of other text spread evenly between its paragraphs."""
    other = re.sub(r"\s+", " ", " ".join(topics.values()))
    sample = other[:20_000]
    length = tokens * len(sample) // len(engine.tokenize(sample, raw=True))
    paragraphs = DIRECTORY.split("\n\n")
    step = length // len(paragraphs)
    parts = []
    for index, paragraph in enumerate(paragraphs):
        parts += [other[index * step : (index + 1) * step], paragraph]
    return "\n\n".join(filter(None, parts))


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)


def measure(model, tokens, max_tokens):
    engine = minigen.load(model)
    text = scattered(engine, tokens)
    started, memory = time.process_time(), peak_megabytes()
    result = engine.extract(text, SCHEMA, max_tokens=max_tokens)
    seconds, memory = time.process_time() - started, peak_megabytes() - memory
    assert result.error is None, result.error
    found = result.value["associations"]
    others = [name for name in found if name not in ASSOCIATIONS]
    print(f"{tokens} tokens: {seconds:.1f} CPU seconds, {memory:.0f} MB", end=", ")
    print(
        f"{len(found) - len(others)} of {len(ASSOCIATIONS)} associations, {len(others)} others {others[:8]}", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--tokens", type=int, nargs="+", help="of other text")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = options.model or tiny.write_model(folder)
        max_tokens = 512 if options.model else 16  # a random model never ends an answer by itself
        for tokens in options.tokens or ([0, 11_000] if options.model else [11_000, 110_000]):
            process = multiprocessing.get_context("spawn").Process(target=measure, args=(model, tokens, max_tokens))
            process.start()
            process.join()
            if process.exitcode:
                sys.exit(process.exitcode)


if __name__ == "__main__":
    main()
