"""`/v1/completions`: text or token ids, continued without the chat template."""

import itertools
from typing import Any

from minigen.core.load import Json
from minigen.engine.request import Request, Update
from minigen.server import fields as shared
from minigen.server.fields import BadField, Fields
from minigen.server.route import MAX_CHOICES, Choices


class Completions(Choices):
    prefix, objects = "cmpl", ("text_completion", "text_completion")

    def read(self, fields: Fields, options: Json) -> list[Request]:
        self.offsets: dict[int, int] = {}  # in each choice, where the next token starts, counting from its prompt
        prompt = fields.need("prompt")
        prompts = prompt if isinstance(prompt, list) and isinstance(prompt[0], str | list) else [prompt]
        if len(prompts) > MAX_CHOICES:
            raise BadField("prompt", f"holds {len(prompts)} prompts; the limit is {MAX_CHOICES}")
        form = fields.inner("response_format")
        implied = shared.constraint_options(fields, form, form.inner("json_schema"))
        implied |= {"raw": True, "logprobs": fields.take("logprobs", int)}
        return self.repeated([Request(prompt, **implied | options) for prompt in prompts], fields)

    def choice(self, index: int, update: Update) -> Json:
        choice = {"index": index, "text": update.text, "logprobs": None, "finish_reason": None}
        if update.reasoning:  # only if the request has a thinking option
            choice["reasoning"] = update.reasoning
        if self.requests[index].logprobs is None:
            return choice
        entries = self.logprobs(update.logprobs)
        tokens = [entry["token"] for entry in entries]
        start = self.offsets[index] if index in self.offsets else self._length_of(self.requests[index].prompt)
        *starts, self.offsets[index] = itertools.accumulate(map(len, tokens), initial=start)
        logprobs = {"tokens": tokens, "token_logprobs": [entry["logprob"] for entry in entries], "text_offset": starts}
        logprobs["top_logprobs"] = [
            {top["token"]: top["logprob"] for top in [*entry["top_logprobs"], entry]} for entry in entries
        ]
        return choice | {"logprobs": logprobs}

    def _length_of(self, prompt: Any) -> int:
        if isinstance(prompt, str):
            return len(prompt)
        texts = self.vocabulary.tokens
        return len(b"".join(texts[token] for token in prompt if token < len(texts)).decode(errors="replace"))
