"""`minigen extract`: fill a schema from each text. Standard output gets one line of JSON for each, and nothing else."""

import json
import sys
from argparse import Namespace
from typing import Any

from tqdm import tqdm

from minigen.api.engine import Engine
from minigen.cli import files, options
from minigen.core.errors import RequestError
from minigen.core.load import Json
from minigen.engine.request import Result
from minigen.extract.extraction import extract

QUIET_SECONDS = 2  # work that ends sooner shows no progress
WARNINGS = {
    "length": "a chunk ran out of tokens, so values may be missing or cut short",
    "repetition": "the model repeated itself in a chunk, so values may be missing",
    "incomplete": "an item in the text does not fit the schema, and was left out; --spans lists it",
}


def run(arguments: Namespace) -> int:
    if not arguments.files and sys.stdin.isatty():
        raise RequestError("there is no text: name a file, or send it on standard input")
    settings = options.request_options(arguments)
    settings["schema"] = settings.pop("constraint")
    settings |= {name: getattr(arguments, name) for name in ("instructions", "quote", "chunk_size")}
    texts = [(name, files.read_text(name)) for name in arguments.files or ["-"]]
    engine = options.load_engine(arguments)
    options.advise_on_blas()

    status = 0
    for name, text in texts:
        label = "standard input" if name == "-" else repr(name)[1:-1]
        result = _extract(engine, text, label, settings)
        line = "null" if result.error else result.text
        if arguments.spans:
            spans = json.dumps({} if result.error else result.spans)
            dropped = json.dumps([each._asdict() for each in result.dropped], ensure_ascii=False)
            line = f'{{"file": {json.dumps(name)}, "value": {line}, "spans": {spans}, "dropped": {dropped}}}'
        print(options.harmless(line), flush=True)
        if result.error:
            options.say(f"minigen: error: {label}: {options.harmless(' '.join(result.error.split()))}")
            status = 1
        elif result.finish_reason in WARNINGS:
            options.say(f"minigen: warning: {label}: {WARNINGS[result.finish_reason]}")
    return status


def _extract(engine: Engine, text: str, label: str, settings: Json) -> Result[Any]:
    interval = 0.2 if sys.stderr.isatty() else 10  # a log keeps every update
    with tqdm(desc=label, unit="chunk", delay=QUIET_SECONDS, mininterval=interval, miniters=0, leave=False) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        return extract(engine, text, progress=show, **settings)
