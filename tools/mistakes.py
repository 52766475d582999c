"""Check that the course's tests catch the usual mistakes. Each is put into the solution, and must get a hint.

    python tools/mistakes.py [--verbose]

This shows parts of the solution, so do not read on if you are taking the course.
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path

import pytest
from make_starter import COURSE, blanked

MISTAKES = {
    1: {
        "a spelling encoded as UTF-8": ("bytes(byte_of[letter] for letter in spelling)", "spelling.encode()"),
        "byte 173 taken for printable": ("*range(161, 173), *range(174, 256)", "*range(161, 256)"),
        "special tokens kept as text": ('b"" if added["special"] else ', ""),
        "every added token taken for special": ('if added["special"] else', "if True else"),
    },
    2: {
        "no causal mask": ("mx.where(is_visible, scores, -mx.inf)", "scores"),
        "a causal mask that starts at key 0": ("mx.arange(keys - queries, keys)", "mx.arange(queries)"),
        "unscaled scores": (" / math.sqrt(head_dim)", ""),
        "kv_heads tiled": ("mx.repeat(k, heads // kv_heads, axis=1)", "mx.tile(k, (1, heads // kv_heads, 1))"),
        "the heads left in front": ("return mixed.swapaxes(0, 1)", "return mixed"),
    },
    3: {
        "eps outside the root": ("mx.sqrt(mean_square + eps)", "(mx.sqrt(mean_square) + eps)"),
        "RoPE's pairs interleaved": ("x[..., :half], x[..., half:]", "x[..., ::2], x[..., 1::2]"),
        "sigmoid in place of SiLU": ("gate * mx.sigmoid(gate)", "mx.sigmoid(gate)"),
        "the residual taken after the norm": ("return x + mlp(", "return normed + mlp("),
        "no last norm": ('rms_norm(x, model.weights["norm"], model.config["rms_norm_eps"])', "x"),
    },
    4: {
        "new keys before old": (
            "[old_k, k])\n            v = mx.concatenate([old_v, v]",
            "[k, old_k])\n            v = mx.concatenate([v, old_v]",
        ),
        "positions from 0": ("range(cache.length, len(text))", "range(len(text) - cache.length)"),
        "the length not updated": ("        cache.length = len(text)\n", ""),
        "one store for all layers": ("cache.attend(number,", "cache.attend(0,"),
        "the first token's logits": ("part.stop - 1", "part.start"),
    },
    5: {
        "top-p off by one": ("inclusive=False", "inclusive=True"),
        "top-p past its boundary": ("better < top_p", "better <= top_p"),
        "top-k off by one": ("< top_k", "<= top_k"),
        "multiplying by the temperature": ("/ temperature", "* temperature"),
        "the rank in place of the id": ("return order[rank]", "return rank"),
        "top-p on the probabilities before top-k": ("mx.softmax(ranked)", "mx.softmax(logits[order] / temperature)"),
    },
    6: {
        "a nullable head overlooked": ("derive(tail, byte) if nullable(head) else EMPTY", "EMPTY"),
        "a nullable body overlooked": ("low == 0 or nullable(body)", "low == 0"),
        "the upper count left alone": ("0), high - 1)", "0), high)"),
        "terms not simplified": ("return cat(derive(body", "return Cat(derive(body"),
    },
    7: {
        "the end token allowed anywhere": ("mx.where(dfa.accepting[:, None], states, DEAD)", "states"),
        "tokens without bytes allowed": ("len(vocabulary)), DEAD)", "len(vocabulary)), states)"),
        "each byte run from the first state": ("dfa.table[reached, texts", "dfa.table[states, texts"),
        "no row for FREE": ("    next_state[FREE] = FREE\n", ""),
    },
    8: {
        "a position kept in the constraint": (
            "    logits = next_logits(",
            "    for request in requests:\n"
            "        request.state = vars(step).get(id(next_state), request.state)\n"
            "        vars(step)[id(next_state)] = request.state\n"
            "    logits = next_logits(",
        ),
        "the state never moved on": ("        request.state = state\n", ""),
        "one mask for all requests": ("mx.where(allowed, logits", "mx.where(allowed[0], logits"),
        "a mask that multiplies": ("mx.where(allowed, logits, -mx.inf)", "allowed * logits"),
        "one seed for every draw": ("(request.seed, len(request.answer))))\n", "request.seed))\n"),
        "the first request's settings": ("sample(row, request.temperature", "sample(row, requests[0].temperature"),
        "not done after an end token": ("request.is_done = True", "pass"),
    },
    9: {
        "a single round": ("if mx.array_equal(nearer, distance):\n            return distance", "return nearer"),
        "the token itself not counted": ("len(request.answer) - 1 for", "len(request.answer) for"),
        "a token too many kept back": ("<= left[:, None]", "< left[:, None]"),
        "the answer so far not counted": ("request.max_tokens - len(request.answer) - 1", "request.max_tokens - 1"),
    },
}


def failure(step, source):
    """What the step's tests say of this source, or None if they pass."""
    compile(source, "the mistake", "exec")
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as output:
        (path := Path(folder) / "mistaken.py").write_text(source)
        [tests] = COURSE.glob(f"test_{step}_*.py")
        status = pytest.main([str(tests), f"--file={path}", "-qx", "--tb=line", "-p", "no:cacheprovider"])
    assert status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED), output.getvalue()
    return output.getvalue() if status else None


if __name__ == "__main__":
    solution, missed = (COURSE / "solution.py").read_text(), 0
    for step, mistakes in MISTAKES.items():
        assert not failure(step, solution), f"the solution fails step {step}"
        assert "Next, in course/starter.py" in failure(step, blanked(solution, step))
        for name, (right, wrong) in mistakes.items():
            assert solution.count(right) == 1, f"the solution has changed: {right!r}"
            said = failure(step, solution.replace(right, wrong)) or ""
            is_caught = "Hint: " in said
            missed += not is_caught
            print(f"step {step}: {'caught' if is_caught else 'MISSED'} {name}")
            if "--verbose" in sys.argv or not is_caught:
                print(said)
    sys.exit(missed)
