"""`minigen generate`: one prompt. The answer alone goes to standard output."""

import math
import sys
import time
from argparse import Namespace

from minigen import files
from minigen.cli import options
from minigen.cli.options import say
from minigen.engine.engine import Engine
from minigen.engine.job import Job
from minigen.engine.request import Request
from minigen.errors import MinigenError, RequestError

LONG_PROMPT = 1024


def run(arguments: Namespace) -> int:
    if arguments.raw and arguments.system is not None:
        raise RequestError("--system needs the chat template, which --raw turns off")
    settings = options.request_options(arguments)
    settings["logprobs"] = 1 if arguments.explain else None
    request = Request(options.with_system(_prompt(arguments), arguments.system), **settings)
    engine = options.load_engine(arguments)
    job = engine.submit(request)
    options.advise_on_blas()

    started = time.perf_counter()
    _prefill(engine, job)
    prefilled, early_tokens, shown = time.perf_counter(), job.last.position, 0
    while True:
        pieces = [update.text for update in job.read(shown)]
        print(*pieces, sep="", end="", flush=True)
        shown += len(pieces)
        if result := job.result:
            break
        engine.step()
    print(flush=True)
    if result.error:
        raise MinigenError(result.error)

    if arguments.explain:
        _explain(job)
    rate = max(len(result.tokens) - early_tokens, 0) / (time.perf_counter() - prefilled)
    if arguments.rates or not sys.stderr.isatty():
        say(f"prompt: {result.prompt_tokens} tokens, {result.prompt_tokens / (prefilled - started):.1f} a second", "; ")
        say(f"answer: {len(result.tokens)} tokens in {result.steps} passes, {rate:.1f} tokens a second")
    if result.finish_reason == "length":
        effect = "is valid, but may be cut short or hold filler values" if request.constraint else "was cut short"
        say(f"minigen: warning: the budget of {job.max_tokens} tokens ran out, so the answer {effect}")
    if result.finish_reason == "repetition":
        say("minigen: the model began to repeat itself, and the repeats were dropped")
    return 0


def _prompt(arguments: Namespace) -> str:
    text = arguments.text if arguments.prompt is None else arguments.prompt
    if text not in (None, "-"):
        return text
    omitted = text is None and arguments.prompt_file is None
    text = "" if omitted and sys.stdin.isatty() else files.read_text(arguments.prompt_file or "-")
    if omitted and not text:
        place = "before --choice, which takes all that follows" if arguments.choice else "as an argument"
        raise RequestError(f"the prompt is empty: give it {place}, with --prompt-file, or on standard input")
    return text.rstrip("\n") if arguments.raw else text.strip()  # editors add blank lines that nobody means


def _prefill(engine: Engine, job: Job) -> None:
    while job.result is None and job.prompt_read < len(job.prompt):
        engine.step()
        if len(job.prompt) >= LONG_PROMPT:
            done = min(job.prompt_read, len(job.prompt))
            say(
                f"\rreading the prompt: {done} of {len(job.prompt)} tokens", end="\n" if done == len(job.prompt) else ""
            )


def _explain(job: Job) -> None:
    vocabulary = job.vocabulary

    def show(token: int) -> str:
        text = vocabulary.tokens[token] if token < len(vocabulary) else b""
        special = "<end>" if token in vocabulary.eos_ids else f"<{token}>"
        return repr(text.decode(errors="backslashreplace")) if text else special

    say(f"{'step':>4}  {'token':<20}{'p':>7}{'allowed':>9}{'removed':>9}  notes")
    for step, (token, logprob, (favourite, best), allowed, removed, overruled, _, _, causes) in enumerate(
        job.explain(), 1
    ):
        notes = [f"the mask overruled {show(favourite)} ({math.exp(best):.0%})"] * overruled + list(causes)
        row = f"{step:>4}  {show(token):<20}{math.exp(logprob):>7.1%}{allowed:>9}{max(removed, 0):>9.1%}"
        say(f"{row}  {', '.join(notes)}".rstrip())
