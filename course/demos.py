"""Watch your own engine work on a real model. There is one demo for each step of the course.

    python course/demos.py STEP [TEXT] [--solution]

A demo calls only the functions of its own step and of earlier ones. TEXT replaces its prompt.
"""

import argparse
import codecs
import importlib.util
import json
import math
import sys
import time
from pathlib import Path

import minigen  # before MLX, which then finds the fastest BLAS

# isort: split
from minigen.core import load as core
from minigen.models.hub import locate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = "Once upon a time, in a village by the sea, there lived a baker who could not sleep. One night,"
STRING = r'"[^"\\\x00-\x1f]*"'  # in JSON, without escapes


def tokens(mine, folder, text="The llama 🦙 said hahaha in Zürich."):
    model = mine.load(folder)
    ids = model.encode(text)
    for token in ids:
        print(f"{token:6}  {model.vocabulary[token]}")
    print(f"{len(text)} characters, {len(text.encode())} bytes, {len(ids)} tokens")


def attention(mine, folder, text="The capital of France is"):
    """The rest of the forward pass is minigen's, since yours comes in the next step."""
    mx, model, heads = mine.mx, mine.load(folder), []
    ids = model.encode(text)
    count = len(ids)

    def attend(layer, q, k, v):
        # If the value of token i is 1 at place i and 0 elsewhere, the mix is the list of the weights themselves.
        markers = mx.broadcast_to(mx.eye(count, v.shape[2])[:, None], v.shape)
        weights = mine.attention(q, k, markers)[:, :, :count]  # [T, heads, keys]
        heads.extend((f"Layer {layer.index}, head {head}", weights[:, head]) for head in range(q.shape[1]))
        return mine.attention(q, k, v)

    if not 3 <= count <= 12:
        sys.exit(f"error: give a text of 3 to 12 tokens, so that the table fits; this one has {count}")
    logits = core.load(folder)(mx.array(ids), mx.arange(count), attend, mx.array([count - 1]))[0]
    names = [name_of(model, token)[1:-1].strip()[:8] for token in ids]
    for title, score in [
        ("looks at the token before", lambda weights: mx.diagonal(weights, offset=-1).sum().item()),
        ("looks furthest back into the text", lambda weights: weights[-1, 1:-2].sum().item()),
    ]:
        name, weights = max(heads, key=lambda head: score(head[1]))
        print(f"{name} {title}:\n{'':9}" + "".join(f"{each:>9}" for each in names))
        for query, row in zip(names, weights.tolist()):
            print(f"{query:>9}" + "".join(f"{weight:9.2f}" if weight else f"{'':9}" for weight in row).rstrip())
    print(f"With your attention in all {len(heads)} heads, the model goes on with", name_of(model, logits.argmax()))


def forward_pass(mine, folder, text="The capital of France is"):
    mx, model = mine.mx, mine.load(folder)
    probabilities = mx.softmax(logits_without_cache(mine, model, model.encode(text)))
    print(text, "...")
    for token in mx.argsort(-probabilities)[:5].tolist():
        probability = probabilities[token].item()
        print(f"{name_of(model, token):>12} {probability:6.1%} {'█' * round(60 * probability)}")


def cache(mine, folder, text=STORY):
    mx, model, own = mine.mx, mine.load(folder), mine.KVCache()
    mx.eval(model.weights)
    for title, logits_after in [
        ("Without the cache", lambda ids: logits_without_cache(mine, model, ids)),
        ("With your cache", lambda ids: mine.next_logits(model, [own], [ids])[0]),
    ]:
        print(f"{title}:\n{text}", end="")
        started = time.perf_counter()
        stream(model, text, 48, lambda ids, logits_after=logits_after: logits_after(ids).argmax())
        print(f"({time.perf_counter() - started:.1f} seconds)\n")


def sampling(mine, folder, text=STORY):
    model = mine.load(folder)
    print(text, "...")
    for temperature in [0, 0.8, 2]:

        def draw(ids, temperature=temperature, own=mine.KVCache()):  # noqa: B008
            return mine.sample(mine.next_logits(model, [own], [ids])[0], temperature, math.inf, math.inf, len(ids))

        print(f"\nTemperature {temperature}:", end="")
        stream(model, text, 32, draw)


def derivatives(mine, folder, text="The capital of France is"):
    """The model writes freely. Your derivatives only watch."""
    model, own, term = mine.load(folder), mine.KVCache(), mine.parse(r" [A-Z][a-z]{2,8}, (France|Italy)!")
    ids = model.encode(text)
    print(f"{text} ...\n{'letter':8}what the rest must match\n{'':8}{readable(mine, term)}")
    for _ in range(16):
        ids.append(mine.next_logits(model, [own], [ids])[0].argmax().item())
        for byte in model.vocabulary[ids[-1]]:
            term = mine.derive(term, byte)
            print(f"{chr(byte)!r:8}{readable(mine, term)}")
            if term == mine.EMPTY or mine.nullable(term):
                print(
                    "It matches." if mine.nullable(term) else "No match can start so. A mask would have forbidden it."
                )
                return


def dfa(mine, folder, text="The capital of France is"):
    mx, model, own, pattern = mine.mx, mine.load(folder), mine.KVCache(), r" [A-Z][a-z]{2,8}, (France|Italy)!"
    automaton = mine.compile_dfa([mine.parse(pattern)])
    next_state = mine.token_table(automaton, model.vocabulary, model.end_tokens)
    print(f"{pattern!r} has {len(automaton.table)} states.\n{text} ...")
    print(f"{'state':>5}{'allowed':>9}  {'the model wanted':20}your mask gave")
    ids, state = model.encode(text), automaton.starts[0]
    while ids[-1] not in model.end_tokens:
        probabilities = mx.softmax(mine.next_logits(model, [own], [ids])[0])
        allowed = next_state[state] != mine.DEAD
        wanted, token = probabilities.argmax().item(), mx.where(allowed, probabilities, -1).argmax().item()
        before, after = (f"{name_of(model, each)} {probabilities[each].item():.0%}" for each in (wanted, token))
        print(f"{state:5}{allowed.sum().item():9}  {before:20}{after}")
        ids.append(token)
        state = next_state[state, token].item()


def batch(mine, folder, text="The best thing about the sea is"):
    questions = [
        (text, None),
        ("A good name for a cat is", None),
        ("To make bread, you first", None),
        ("In the year 3000, people will", None),
        ("The Second World War ended in", r" \d{4}\."),
        ("Is the Moon made of cheese? Answer:", r" (Yes|No)\."),
        ("The capital of Japan is", r" [A-Z][a-z]+\."),
        ("Call us on", r" \d{3}-\d{4}\."),
    ]
    model, patterns = mine.load(folder), [pattern for _, pattern in questions if pattern]
    automaton = mine.compile_dfa([mine.parse(pattern) for pattern in patterns])
    next_state = mine.token_table(automaton, model.vocabulary, model.end_tokens)
    starts = dict(zip(patterns, automaton.starts)) | {None: mine.FREE}
    mine.mx.eval(model.weights, next_state)
    seconds = []
    for asked in [questions[:1], questions]:
        requests = [mine.Request(model.encode(prompt), starts[pattern], max_tokens=16) for prompt, pattern in asked]
        started = time.perf_counter()
        mine.run_batch(model, next_state, requests)
        seconds.append(time.perf_counter() - started)
    for (prompt, pattern), request in zip(questions, requests):
        answer = mine.text_of(model, request.answer).decode(errors="replace")
        print(f"{prompt} ...{answer!r}" + (f"  under {pattern.replace(' ', '␣')}" if pattern else ""))
    print(f"The first request alone took {seconds[0]:.1f} seconds. All eight together took {seconds[1]:.1f}.")


def budget(mine, folder, text="Here is the city of Paris, described in JSON:\n"):
    model = mine.load(folder)
    automaton = mine.compile_dfa([mine.parse(rf'\{{"city": {STRING}, "description": {STRING}\}}')])
    next_state = mine.token_table(automaton, model.vocabulary, model.end_tokens)
    cut, whole = (
        [mine.Request(model.encode(text), automaton.starts[0], max_tokens) for max_tokens in (14, 16, 20)] for _ in "ab"
    )
    mine.run_batch(model, next_state, cut)
    mine.generate(model, automaton, whole)
    for title, requests in [("With the mask alone", cut), ("With your budget", whole)]:
        print(f"{title}:")
        for request in requests:
            answer = mine.text_of(model, request.answer).decode(errors="replace")
            print(f"  {request.max_tokens} tokens, {'valid JSON:' if is_json(answer) else 'CUT OFF:':12}{answer}")


DEMOS = [tokens, attention, forward_pass, cache, sampling, derivatives, dfa, batch, budget]


def logits_without_cache(mine, model, ids):
    return mine.forward(model, mine.mx.array(ids), mine.mx.arange(len(ids)), mine.attend_without_cache)[-1]


def stream(model, prompt, count, next_token):
    """Print each token as it comes. One may end inside a character, which the decoder then holds back."""
    ids, decoder = model.encode(prompt), codecs.getincrementaldecoder("utf-8")("replace")
    for _ in range(count):
        ids.append(next_token(ids).item())
        if ids[-1] in model.end_tokens:
            break
        text = decoder.decode(model.vocabulary[ids[-1]])
        print("".join(letter if letter.isprintable() else " " for letter in text), end="", flush=True)
    print()


def name_of(model, token):
    token = int(token)
    return "<end>" if token in model.end_tokens else repr(model.vocabulary[token].decode(errors="replace"))


def is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def readable(mine, term):
    """A term as a pattern. A space is shown as ␣."""
    if term in (mine.EMPTY, mine.EPSILON):
        return "∅" if term == mine.EMPTY else "ε"
    match term:
        case mine.Bytes(allowed):
            first, last = chr(min(allowed)), chr(max(allowed))
            return first.replace(" ", "␣") if first == last else f"[{first}-{last}]"
        case mine.Cat(head, tail):
            return readable(mine, head) + readable(mine, tail)
        case mine.Or(options):
            return "(" + "|".join(sorted(readable(mine, option) for option in options)) + ")"
        case mine.Repeat(body, low, high):
            return f"{readable(mine, body)}{{{low},{high}}}"


def imported(path):
    spec = importlib.util.spec_from_file_location("mine", path)
    sys.modules["mine"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", type=int, choices=range(1, len(DEMOS) + 1))
    parser.add_argument("text", nargs="?", help="a prompt of your own")
    parser.add_argument("--solution", action="store_true", help="run solution.py, and not starter.py")
    parser.add_argument("--model", default=MODEL, help="a folder or a Hub id (default: %(default)s, 270 MB)")
    arguments = parser.parse_intermixed_args()
    mine = imported(Path(__file__).parent / ("solution.py" if arguments.solution else "starter.py"))
    demo = DEMOS[arguments.step - 1]
    try:
        folder = locate(arguments.model)
        demo(mine, folder, arguments.text) if arguments.text else demo(mine, folder)
    except NotImplementedError as error:
        sys.exit(f"course/starter.py is not that far yet ({error}). To see the demo now, add --solution.")
    except minigen.MinigenError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
