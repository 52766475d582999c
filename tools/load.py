"""Put `minigen serve` under mixed load, on loopback, with a tiny model of its own.

    python tools/load.py [--requests 1000] [--clients 32]

Requests are plain or constrained, streamed or not, with bad ones and disconnects among them. It fails on a 5xx, a
hang, an invalid answer, an answer that differs from the same request run alone, or memory that keeps growing.
The server's caches are made small, so that they fill during the warm-up and any later growth is a leak.
"""

import argparse
import contextlib
import http.client
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import minigen

# isort: split
import oracle
import tiny

TIMEOUT = 120
SERVER = """
from minigen import cli
from minigen.core import memo
memo.LIMIT_BYTES = 4 << 20
raise SystemExit(cli.main())
"""
SCHEMAS = [
    {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}, "required": ["name"]},
    {"type": "array", "items": {"type": "string", "maxLength": 5}, "uniqueItems": True, "minItems": 2},
    {"type": "object", "additionalProperties": {"type": "number", "minimum": 0}},
    {"oneOf": [{"type": "string", "format": "date"}, {"type": "array", "items": {"$ref": "#"}}]},
]
PATTERN = r"[A-Z][a-z]+ \d{2,4}"
BAD = [b"{", b'{"messages": []}', b'{"messages": [{"role": "user", "content": "a"}], "n": 2}']


def plan(number):
    rng = random.Random(number)
    kind = rng.choices(["plain", "schema", "regex", "bad", "disconnect"], [30, 40, 10, 10, 10])[0]
    options = {"seed": number, "temperature": 1.0, "top_p": rng.choice([1, 0.9]), "max_tokens": rng.randint(20, 60)}
    messages = [{"role": "user", "content": "a shared opening " * rng.randint(0, 9) + str(number)}]
    return kind, messages, options, rng.choice(SCHEMAS), rng.random() < 0.5


def send(port, number):
    """The status and the text."""
    kind, messages, options, schema, streamed = plan(number)
    body = {"messages": messages, "stream": streamed, **options}
    body |= {
        "schema": {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}},
        "regex": {"guided_regex": PATTERN},
        "disconnect": {"max_tokens": 1500, "logit_bias": {"1": -100}},
    }.get(kind, {})
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)) as connection:
        connection.request("POST", "/v1/chat/completions", BAD[number % 3] if kind == "bad" else json.dumps(body))
        if kind == "disconnect":
            time.sleep(0.05)
            return None, None
        response = connection.getresponse()
        data = response.read().decode()
    if response.status != 200:
        return response.status, None
    if not streamed:
        return 200, json.loads(data)["choices"][0]["message"]["content"]
    *events, done = (event.removeprefix("data: ") for event in data.strip().split("\n\n"))
    if done != "[DONE]":
        return 500, None
    return 200, "".join(json.loads(event)["choices"][0]["delta"].get("content", "") for event in events)


def verdict(engine, number, status, text):
    kind, messages, options, schema, _ = plan(number)
    if status != {"bad": 400, "disconnect": None}.get(kind, 200):
        return f"FAILED: status {status}"
    if status != 200:
        return kind
    if (kind == "schema" and oracle.checker(schema)(text)) or (kind == "regex" and not re.fullmatch(PATTERN, text)):
        return "FAILED: invalid"
    constraint = {"schema": minigen.JsonSchema(schema), "regex": minigen.Regex(PATTERN)}.get(kind)
    return kind if engine.generate(messages, constraint=constraint, **options).text == text else "FAILED: differs"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=32)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        engine = minigen.load(tiny.write_model(folder), drafting=False, prefix_cache_bytes=0)
        command = [sys.executable, "-c", SERVER, "serve", "--model", folder, "--port", "0"]
        with subprocess.Popen([*command, "--prefix-cache-bytes", "8M"], stderr=log) as server:
            try:
                replies, megabytes = drive(server, log, arguments)
            finally:
                server.terminate()
    counts = Counter(verdict(engine, number, *reply) for number, reply in enumerate(replies))
    print(dict(counts), f"\nresident MB after each tenth: {megabytes}\nserver exit status: {server.returncode}")
    grew = max(megabytes[5:]) > 1.1 * max(megabytes[:5])
    sys.exit(grew or server.returncode != 0 or any(name.startswith("FAILED") for name in counts))


def drive(server, log, arguments):
    deadline = time.monotonic() + TIMEOUT
    while log.seek(0) or not (found := re.search(r"127\.0\.0\.1:(\d+)", log.read())):
        if time.monotonic() > deadline or server.poll() is not None:
            sys.exit("the server did not start")
        time.sleep(0.1)
    replies, megabytes, started = [], [], time.perf_counter()
    with ThreadPoolExecutor(arguments.clients) as pool:
        for reply in pool.map(lambda number: send(int(found[1]), number), range(arguments.requests)):
            replies.append(reply)
            if len(replies) * 10 // arguments.requests > len(megabytes):
                megabytes.append(int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(server.pid)])) // 1024)
    print(f"{arguments.requests} requests from {arguments.clients} clients in {time.perf_counter() - started:.0f} s")
    return replies, megabytes


if __name__ == "__main__":
    main()
