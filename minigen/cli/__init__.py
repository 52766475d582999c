"""The `minigen` command. This file only parses arguments; each command's module is imported when it runs."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from minigen.errors import MinigenError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SIZE_UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # the locale's encoding may lack a character of the answer
    try:
        return importlib.import_module(f"minigen.cli.{arguments.command}").run(arguments)
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (MinigenError, OSError) as error:
        print("minigen: error:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nminigen: interrupted", file=sys.stderr)
        return 130


def size(text: str) -> int:
    """Bytes, with an optional K, M or G."""
    number = text.upper().removesuffix("B").removesuffix("I")
    unit = SIZE_UNITS.get(number[-1:], 1)
    amount = float(number[:-1] if unit > 1 else number) * unit
    if not amount >= 0:
        raise ValueError  # argparse words the message
    return int(min(amount, 2**62))


def _parser() -> Parser:
    parser = Parser(prog="minigen", description="Generate text that always matches a regex or a JSON Schema.")
    commands = parser.add_subparsers(dest="command", required=True)

    generate = commands.add_parser("generate", help="answer one prompt")
    prompt = generate.add_mutually_exclusive_group()
    prompt.add_argument("text", nargs="?", metavar="PROMPT", help="the prompt; standard input if it is - or absent")
    prompt.add_argument("--prompt", "-p", help="the same as PROMPT")
    prompt.add_argument("--prompt-file", metavar="FILE", help="read the prompt from a file")
    generate.add_argument("--explain", action="store_true", help="show what the constraint did at each token")
    _add_request_options(generate)
    _add_model_options(generate)

    batch = commands.add_parser("batch", help="run a JSON Lines file of requests")
    batch.add_argument("input", metavar="IN.jsonl", help="one request a line; - is standard input")
    batch.add_argument("--output", "-o", metavar="OUT.jsonl", help="add missing results here (default: print all)")
    _add_request_options(batch)
    _add_model_options(batch)

    serve = commands.add_parser("serve", help="serve OpenAI clients")
    serve.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    serve.add_argument("--port", type=int, default=8080, help="default: %(default)s; 0 picks a free one")
    serve.add_argument("--api-key", default=os.environ.get("MINIGEN_API_KEY"), help="default: $MINIGEN_API_KEY")
    serve.add_argument("--max-queue", type=int, default=64, help="requests that may wait (default: %(default)s)")
    serve.add_argument("--max-tokens", type=int, default=1024, help="for requests that set none (default: %(default)s)")
    _add_model_options(serve)

    dfa = commands.add_parser("dfa", help="draw a constraint's automaton")
    source = dfa.add_mutually_exclusive_group(required=True)
    source.add_argument("regex", nargs="?", metavar="PATTERN", help="a regular expression")
    source.add_argument("--schema", help="a JSON Schema: a file, or inline JSON")
    dfa.add_argument("--format", choices=["mermaid", "dot"], default="mermaid", help="default: %(default)s")
    dfa.add_argument("--max-states", type=int, default=60, help="draw no more than this (default: %(default)s)")
    dfa.set_defaults(choice=None, extra_keys=False, whitespace="compact")
    return parser


def _add_request_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("constraint")
    kind = group.add_mutually_exclusive_group()
    kind.add_argument("--schema", help="a JSON Schema: a file, or inline JSON")
    kind.add_argument("--regex", help="a regular expression that the whole answer must match")
    kind.add_argument("--choice", action="extend", nargs="+", help="the allowed answers")
    group.add_argument("--extra-keys", action="store_true", help="allow keys that the schema does not declare")
    group.add_argument("--whitespace", choices=["flexible", "compact"], default="flexible", help="between JSON tokens")
    group.add_argument("--no-stop-loops", dest="stop_loops", action="store_false", help="let JSON repeat itself")
    group = parser.add_argument_group("answer")
    group.add_argument("--system", "--system-prompt", help="a system message")
    group.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    group.add_argument("--max-tokens", "-m", type=int, default=512, help="default: %(default)s")
    group.add_argument("--temperature", "--temp", type=float, help="default: greedy, or 1 with the three below")
    group.add_argument("--top-k", type=int, help="sample among this many best tokens")
    group.add_argument("--top-p", type=float, help="sample among the best tokens that make up this probability")
    group.add_argument("--min-p", type=float, help="drop tokens less likely than this share of the best")
    group.add_argument("--seed", type=int, help="make sampling repeatable")
    group.add_argument("--repetition-penalty", type=float, help="divide the logits of used tokens by this")
    group.add_argument("--presence-penalty", type=float, help="subtract this from the logits of used tokens")
    group.add_argument("--frequency-penalty", type=float, help="subtract this for each use")
    group.add_argument("--stop", action="append", help="end before this text; may be given more than once")


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("--model", default=DEFAULT_MODEL, help="a Hub id or a folder (default: %(default)s)")
    group.add_argument("--revision", help="a branch, tag or commit on the Hub")
    group.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="default: the device's fastest")
    group.add_argument("--max-batch", type=int, default=16, help="requests that run at once (default: %(default)s)")
    group.add_argument("--kv-cache-bytes", type=size, metavar="SIZE", help="memory for running requests, such as 2G")
    group.add_argument(
        "--prefix-cache-bytes", type=size, metavar="SIZE", help="memory for reusable prompts; 0 for none"
    )
    group.add_argument("--no-drafting", dest="drafting", action="store_false", help="one token for each forward pass")
