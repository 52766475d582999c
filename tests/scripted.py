"""An engine whose model follows a script, for testing what the engine does with a model's choices."""

import mlx.core as mx

import minigen


class ScriptedModel:
    """`script(text)` gives the texts that the model would like to write next, its favourite first; "" ends."""

    def __init__(self, real, vocabulary, script):
        self.config, self.kv_bytes_per_token = real.config, real.kv_bytes_per_token
        self.vocabulary, self.script = vocabulary, script
        self.passes = 0

    def __call__(self, rows):
        self.passes += 1
        logits = []
        for row in rows:
            # The model sees its context only through the cache, so a wrong rewind shows in the answer.
            new = mx.array(row.tokens, mx.float32).reshape(1, 1, -1, 1)
            context = [
                int(token) for token in row.cache.write(0, row.start, mx.concatenate([new, new]))[0].flatten().tolist()
            ]
            logits += [self.scores(context[: len(context) - back]) for back in reversed(range(row.sampled))]
        return mx.array(logits)

    def scores(self, context):
        text = b"".join(self.vocabulary.tokens[token] for token in context)
        scores = [0.0] * len(self.vocabulary)
        for rank, wish in reversed(list(enumerate(self.script(text)))):
            for token, piece in enumerate(self.vocabulary.tokens):
                if (piece and wish.startswith(piece)) or (not wish and token in self.vocabulary.eos_ids):
                    scores[token] = 90.0 - 20 * rank + len(piece)
        return scores


def writes(*drafts):
    """A script that follows the first draft that agrees with the text so far, and otherwise closes what is open."""
    drafts = [draft.encode() for draft in drafts]
    return lambda text: [draft[len(text) :] for draft in drafts if draft.startswith(text)][:2] + [b"}", b"]"]


def scripted(folder, script, **options):
    engine = minigen.load(folder, **options)
    engine._batch.model = ScriptedModel(engine._batch.model, engine.vocabulary, script)
    return engine


PROMPT = [0]  # a token with no text
