"""Chat templates in the shapes that real ones have, each with its markers and its way to write calls."""

import json
from typing import NamedTuple

import tiny

TAGGED = """
{%- if tools %}<|turn|>system
Tools: {{ tools | tojson }}</s>{% endif %}
{%- for m in messages %}<|turn|>{{ m.role }}
{{ m.content }}{% for c in m.tool_calls %}{{ '\n' if m.content or not loop.first }}<tool_call>
{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}
</tool_call>{% endfor %}</s>{% endfor %}
{%- if add_generation_prompt %}<|turn|>assistant
{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}{% endif %}"""
OPENS_A_THOUGHT = """
{%- for m in messages if m.role != 'tool' %}<|turn|>{{ m.role }}
{{ m.content }}</s>{% endfor %}
{%- if add_generation_prompt %}<|turn|>assistant
<think>{{ '\n' }}{% endif %}"""
BARE = """
{%- if tools %}Tools: {{ tools | tojson }}{% endif %}
{%- for m in messages %}<|turn|>{{ m.role }}
{% if m.tool_calls %}{{ raise_exception('one call') if m.tool_calls | length > 1 }}
{{- {'name': m.tool_calls[0].function.name, 'parameters': m.tool_calls[0].function.arguments} | tojson }}
{%- else %}{{ m.content }}{% endif %}</s>{% endfor %}
{%- if add_generation_prompt %}<|turn|>assistant{{ '\n' }}{% endif %}"""
LISTED = """
{%- if tools %}Tools: {{ tools | tojson }}{% endif %}
{%- for m in messages %}{{ raise_exception('no system') if m.role == 'system' }}<|turn|>{{ m.role }}
{{ m.content }}{% if m.tool_calls %}[CALLS][{% for c in m.tool_calls %}
{{- raise_exception('bad id') if c.id | length != 9 }}{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}
{{- ']' if loop.last else ', ' }}{% endfor %}{% endif %}</s>{% endfor %}
{%- if add_generation_prompt %}<|turn|>assistant{{ '\n' }}{% endif %}"""
NAMED = """
{%- if tools %}Tools: {{ tools | tojson }}{% endif %}
{%- for m in messages %}<|turn|>{{ m.role }}
{{ m.content }}{% for c in m.tool_calls %}[CALLS]{{ c.function.name }}[ID]{{ c.id }}[ARGS]
{{- c.function.arguments | tojson }}{% endfor %}</s>{% endfor %}
{%- if add_generation_prompt %}<|turn|>assistant{{ '\n' }}{% endif %}"""

THINK, CALL = ("<think>", "</think>"), ("<tool_call>", "</tool_call>")
STRADDLERS = ["<th", "ink>", "k>\n", ".</", 'k>{"', ">\n{", ".<tool", "_call>", "}\n</", "}}", "\n\n"]


def tagged(calls):
    return "\n".join(f"<tool_call>\n{json.dumps({'name': n, 'arguments': a})}\n</tool_call>" for n, a in calls)


def bare(calls):
    return json.dumps({"name": calls[0][0], "parameters": calls[0][1]})


def listed(calls):
    return "[CALLS]" + json.dumps([{"name": n, "arguments": a, "id": "abcdefghi"} for n, a in calls])


def named(calls):
    return "".join(f"[CALLS]{n}[ID]abcdefghi[ARGS]{json.dumps(a)}" for n, a in calls)


class Family(NamedTuple):
    template: str
    added: dict
    write: object
    thought: tuple = ()
    kind: str = "byte-level"

    def folder(self, path):
        tokenizer = tiny.tokenizer_json(self.kind, added={"<|turn|>": True} | self.added, more=STRADDLERS)
        return tiny.write_model(path, tokenizer, template=self.template, max_position_embeddings=4096)


FAMILIES = {
    "added": Family(TAGGED, dict.fromkeys(THINK + CALL, False), tagged, THINK),
    "special": Family(TAGGED, dict.fromkeys(THINK + CALL, True), tagged, THINK),
    "plain": Family(TAGGED, {}, tagged, THINK),
    "opens": Family(OPENS_A_THOUGHT, dict.fromkeys(THINK, False), tagged, THINK),
    "bare": Family(BARE, {"<|python_tag|>": True}, bare),
    "listed": Family(LISTED, {"[CALLS]": True}, listed, kind="sentencepiece"),
    "named": Family(
        NAMED, dict.fromkeys(["[CALLS]", "[ID]", "[ARGS]", "[THINK]", "[/THINK]"], True), named, ("[THINK]", "[/THINK]")
    ),
}
