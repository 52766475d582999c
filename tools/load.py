"""Put `minigen serve`, at its default settings, under mixed load on loopback, with a tiny model of its own.

    python tools/load.py [--requests 20000] [--clients 32]

Requests go to every route. They are plain, constrained or call tools, streamed or not, with bad ones and clients that
hang up among them. It fails on a 5xx, a hang, an invalid answer, an answer that differs when the request runs alone
(one in twenty is run again), or threads or memory past their limits.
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
from pathlib import Path

import minigen  # noqa: F401 (it loads OpenBLAS ahead of MLX)

# isort: split
import oracle
import tiny

TIMEOUT = 120
MAX_MEGABYTES, MAX_LATE_GROWTH = 400, 1.05  # the growth is that of the last three tenths of the run
LATE_THREADS = 3  # these start on first need, and stay: MLX's own, one for each of its streams
CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
KINDS = {"plain": 30, "schema": 25, "new pattern": 10, "grammar": 5, "tool": 5, "get": 5, "bad": 10, "hang up": 10}
SCHEMAS = [
    {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}, "required": ["name"]},
    {"type": "object", "additionalProperties": {"type": "number", "minimum": 0}},
    {"type": "array", "items": {"type": "string", "maxLength": 5}, "uniqueItems": True, "minItems": 1},
    {"oneOf": [{"type": "string", "format": "date"}, {"type": "array", "items": {"$ref": "#"}}]},
]
CHECKERS = [oracle.checker(schema) for schema in SCHEMAS]
GRAMMAR = 'root ::= "(" root* ")"'
BAD = [b"{", b'{"messages": []}', b'{"input": "a", "prompt": "a", "previous_response_id": "b"}']


def is_balanced(text):
    while "()" in text[1:-1]:
        text = text.replace("()", "", 1)
    return text == "()"


def plan(number):
    """A request's kind, path and body, and a check of each of its answers."""
    rng = random.Random(number)
    [kind] = rng.choices(list(KINDS), KINDS.values())
    path = rng.choice([CHAT, RESPONSES] if kind == "tool" else [CHAT, RESPONSES, COMPLETIONS])
    prompt = "a shared opening " * rng.randint(0, 4) + str(number)
    body = {CHAT: {"messages": [{"role": "user", "content": prompt}]}, RESPONSES: {"input": prompt}}.get(path)
    body = (body or {"prompt": prompt}) | {"stream": rng.random() < 0.5, "max_tokens": rng.randint(6, 16)}
    body |= {"seed": number, "temperature": 1.0, "top_p": rng.choice([1, 0.9])}
    if path != RESPONSES and rng.random() < 0.1:
        body["n"] = 2
    which = rng.randrange(2 if kind == "tool" else len(SCHEMAS))
    match kind:
        case "schema":
            form = {"name": "x", "schema": SCHEMAS[which]}
            if path == RESPONSES:
                body["text"] = {"format": {"type": "json_schema"} | form}
            else:
                body["response_format"] = {"type": "json_schema", "json_schema": form}
        case "tool":
            function = {"name": "f", "parameters": SCHEMAS[which]}
            tool = {"type": "function"} | (function if path == RESPONSES else {"function": function})
            body |= {"tools": [tool], "tool_choice": "required", "max_tokens": body["max_tokens"] + 54}
        case "new pattern":
            pattern = rf"[A-Z][a-z]+ {number}-\d{{2,4}}"
            body |= {"guided_regex": pattern, "max_tokens": 16}
            return kind, path, body, lambda text: re.fullmatch(pattern, text)
        case "grammar":
            return kind, path, body | {"grammar": GRAMMAR}, is_balanced
        case "hang up":
            body |= {"max_tokens": 1500, "logit_bias": {"1": -100}}
    return kind, path, body, lambda text: kind == "plain" or not CHECKERS[which](text)


def answers_in(data, streamed):
    """The text, or the arguments of the call, of each choice."""
    events = (
        [json.loads(event) for event in re.findall(r"^data: (\{.*)", data, re.M)] if streamed else [json.loads(data)]
    )
    if output := events[-1].get("response", events[-1]).get("output"):
        return [output[-1].get("arguments") or output[-1]["content"][0]["text"]]
    if "error" in events[-1] or (streamed and not data.endswith("data: [DONE]\n\n")):
        return []
    texts = {}
    for choice in (choice for event in events for choice in event["choices"]):
        message = choice.get("message") or choice.get("delta") or {"content": choice.get("text")}
        pieces = [call["function"]["arguments"] for call in message.get("tool_calls", ())] or [message.get("content")]
        texts[choice["index"]] = texts.get(choice["index"], "") + "".join(filter(None, pieces))
    return list(texts.values())


def send(port, number):
    """The request's kind, or what went wrong, and its answers."""
    kind, path, body, is_valid = plan(number)
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)) as connection:
        if kind == "get":
            connection.request("GET", ["/health", "/v1/models"][number % 2])
        else:
            connection.request("POST", path, BAD[number % 3] if kind == "bad" else json.dumps(body))
        if kind == "hang up":
            time.sleep(0.05)
            return kind, None
        response = connection.getresponse()
        data = response.read().decode()
    if response.status != (400 if kind == "bad" else 200):
        return f"FAILED: request {number} got {data[:200]}", None
    if kind in ("bad", "get"):
        return kind, None
    answers = answers_in(data, body["stream"])
    valid = len(answers) == body.get("n", 1) and all(map(is_valid, answers))
    return kind if valid else f"FAILED: request {number} got {answers or data[-200:]}", answers


def footprint(pid):
    """Resident megabytes, and threads."""
    megabytes = int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])) // 1024
    each_thread = subprocess.check_output(["ps", "-M" if sys.platform == "darwin" else "-L", "-p", str(pid)])
    return megabytes, each_thread.count(b"\n") - 1


def drive(server, port, arguments):
    send(port, 0)
    _, idle_threads = footprint(server.pid)
    replies, samples, started = [], [], time.perf_counter()
    with ThreadPoolExecutor(arguments.clients) as pool:
        for reply in pool.map(lambda number: send(port, number), range(arguments.requests)):
            replies.append(reply)
            if reply[0].startswith("FAILED"):
                print(reply[0], flush=True)
            if len(replies) * 10 // arguments.requests > len(samples):
                samples.append(footprint(server.pid))
                print("{} requests: {} MB, {} threads".format(len(replies), *samples[-1]), flush=True)
    print(f"{arguments.requests} requests from {arguments.clients} clients in {time.perf_counter() - started:.0f} s")
    counts = Counter(kind.partition(":")[0] for kind, _ in replies)
    for number in range(0, arguments.requests, 20):
        counts["the same alone" if send(port, number) == replies[number] else f"FAILED: {number} differs alone"] += 1
    time.sleep(1)
    megabytes, threads = zip(*samples, footprint(server.pid))
    print(dict(counts), f"at rest: {megabytes[-1]} MB, {threads[-1]} threads", sep="\n")
    problems = {
        "bad answers": any(name.startswith("FAILED") for name in counts),
        f"more than {MAX_MEGABYTES} MB": max(megabytes) > MAX_MEGABYTES,
        "memory still grows": arguments.requests >= 20_000 and max(megabytes) > MAX_LATE_GROWTH * max(megabytes[:7]),
        "too many threads": max(threads) > idle_threads + 2 * arguments.clients,
        "threads are left at rest": threads[-1] > idle_threads + LATE_THREADS,
    }
    return [name for name, found in problems.items() if found]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--clients", type=int, default=32)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tiny.write_model(folder, num_hidden_layers=1)
        command = [sys.executable, "-m", "minigen", "serve", "--model", folder, "--port", "0"]
        log = Path(folder, "log")
        with log.open("w") as output, subprocess.Popen(command, stderr=output) as server:
            try:
                while not (found := re.search(r"127\.0\.0\.1:(\d+)", log.read_text())):
                    if server.poll() is not None:
                        sys.exit(log.read_text())
                    time.sleep(0.1)
                problems = drive(server, int(found[1]), arguments)
            finally:
                server.terminate()
        if server.returncode or "Traceback" in log.read_text():
            problems.append("the server raised")
    sys.exit(", ".join(problems) or 0)


if __name__ == "__main__":
    main()
