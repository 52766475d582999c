"""Run nine common clients, written as their quick-starts show, against `minigen serve` on loopback.

    pip install ".[clients]" && python tools/clients.py [--model MODEL] [--only CLIENT[:CHECK]...]

Each client tries whatever it offers of text, streaming, structured output, partial objects and a loop with a tool. The
script prints each answer and then a table, and fails if the server refused a request. The clients' telemetry, tracing
and remote cost maps are off, and no host but loopback can be looked up.
"""

import argparse
import asyncio
import contextlib
import importlib.metadata
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pydantic import BaseModel

QUIET = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",  # DSPy reads it too
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "PYDANTIC_AI_NO_BANNER": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
}
CHECKS = ["text", "stream", "structured", "partial", "tools"]
MODEL = "local"
QUESTION, FACT, TASK = "What is the capital of France?", "Jason is 25 years old.", "What is the weather in Paris?"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Get the weather in a city.", "parameters": PARAMETERS}
cities_asked = []
wait = asyncio.Runner().run  # one loop for all, as the clients keep connections that belong to it


class Person(BaseModel):
    name: str
    age: int


def get_weather(city: str) -> str:
    """Get the weather in a city.

    Args:
        city: The city's name.
    """
    cities_asked.append(city)
    return f"It is 17 degrees and foggy in {city}."


def user(text):
    return [{"role": "user", "content": text}]


def collected(stream):
    async def collect():
        return [item async for item in stream]

    return wait(collect())


def chat_loop(create):
    messages, tools = user(TASK), [{"type": "function", "function": FUNCTION}]
    for _ in range(4):
        message = create(model=MODEL, messages=messages, tools=tools).choices[0].message
        messages.append(message)
        for call in message.tool_calls or ():
            answer = get_weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": answer})
        if not message.tool_calls:
            break
    return message.content


# Each client gives its checks. `stream` returns pieces of text, and `partial` the objects on the way to a Person.


def openai_chat():
    import openai

    chat = openai.OpenAI().chat.completions

    def partial():
        with chat.stream(model=MODEL, messages=user(FACT), response_format=Person) as events:
            return [event.parsed for event in events if event.type == "content.delta"]

    return {
        "text": lambda: chat.create(model=MODEL, messages=user(QUESTION)).choices[0].message.content,
        "stream": lambda: [
            chunk.choices[0].delta.content for chunk in chat.create(model=MODEL, messages=user(QUESTION), stream=True)
        ],
        "structured": lambda: (
            chat.parse(model=MODEL, messages=user(FACT), response_format=Person).choices[0].message.parsed
        ),
        "partial": partial,
        "tools": lambda: chat_loop(chat.create),
    }


def openai_responses():
    import openai

    responses = openai.OpenAI().responses

    def stream():
        with responses.stream(model=MODEL, input=QUESTION) as events:
            return [event.delta for event in events if event.type == "response.output_text.delta"]

    def tools():
        items = user(TASK)
        for _ in range(4):
            response = responses.create(model=MODEL, input=items, tools=[{"type": "function"} | FUNCTION])
            calls = [item for item in response.output if item.type == "function_call"]
            items += response.output
            for call in calls:
                answer = get_weather(**json.loads(call.arguments))
                items.append({"type": "function_call_output", "call_id": call.call_id, "output": answer})
            if not calls:
                break
        return response.output_text

    return {
        "text": lambda: responses.create(model=MODEL, input=QUESTION).output_text,
        "stream": stream,
        "structured": lambda: responses.parse(model=MODEL, input=FACT, text_format=Person).output_parsed,
        "tools": tools,
    }


def instructor():
    import instructor

    client = instructor.from_provider(f"openai/{MODEL}")
    return {
        "structured": lambda: client.create(response_model=Person, messages=user(FACT)),
        "partial": lambda: list(client.create_partial(response_model=Person, messages=user(FACT))),
    }


def langchain():
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=MODEL)
    return {
        "text": lambda: model.invoke(QUESTION).content,
        "stream": lambda: [chunk.content for chunk in model.stream(QUESTION)],
        "structured": lambda: model.with_structured_output(Person).invoke(FACT),
        "partial": lambda: list(model.with_structured_output(Person.model_json_schema()).stream(FACT)),
        "tools": lambda: create_agent(model, [get_weather]).invoke({"messages": user(TASK)})["messages"][-1].content,
    }


def pydantic_ai():
    from pydantic_ai import Agent

    def agent(**options):
        return Agent(f"openai:{MODEL}", **options)

    async def stream():
        async with agent().run_stream(QUESTION) as run:
            return [piece async for piece in run.stream_text(delta=True, debounce_by=None)]

    async def partial():
        async with agent(output_type=Person).run_stream(FACT) as run:
            return [person async for person in run.stream_output(debounce_by=None)]

    return {
        "text": lambda: wait(agent().run(QUESTION)).output,
        "stream": lambda: wait(stream()),
        "structured": lambda: wait(agent(output_type=Person).run(FACT)).output,
        "partial": lambda: wait(partial()),
        "tools": lambda: wait(agent(tools=[get_weather]).run(TASK)).output,
    }


def litellm():
    import litellm

    def create(model=MODEL, **options):
        return litellm.completion(f"openai/{model}", **options)

    return {
        "text": lambda: create(messages=user(QUESTION)).choices[0].message.content,
        "stream": lambda: [chunk.choices[0].delta.content for chunk in create(messages=user(QUESTION), stream=True)],
        "structured": lambda: json.loads(
            create(messages=user(FACT), response_format=Person).choices[0].message.content
        ),
        "tools": lambda: chat_loop(create),
    }


def openai_agents():
    from agents import Agent, Runner, function_tool

    def run(prompt, **options):
        return wait(Runner.run(Agent("Assistant", model=MODEL, **options), prompt, max_turns=4)).final_output

    async def stream():
        events = Runner.run_streamed(Agent("Assistant", model=MODEL), QUESTION).stream_events()
        raw = [event.data async for event in events if event.type == "raw_response_event"]
        return [event.delta for event in raw if event.type == "response.output_text.delta"]

    return {
        "text": lambda: run(QUESTION),
        "stream": lambda: wait(stream()),
        "structured": lambda: run(FACT, output_type=Person),
        "tools": lambda: run(TASK, tools=[function_tool(get_weather)]),
    }


def dspy():
    import dspy

    lm = dspy.LM(f"openai/{MODEL}", api_base=os.environ["OPENAI_BASE_URL"], cache=False)
    dspy.configure(lm=lm)

    class Extract(dspy.Signature):
        text: str = dspy.InputField()
        person: Person = dspy.OutputField()

    def stream():
        listener = dspy.streaming.StreamListener(signature_field_name="answer")
        program = dspy.streamify(dspy.Predict("question -> answer"), stream_listeners=[listener])
        return [item.chunk for item in collected(program(question=QUESTION)) if hasattr(item, "chunk")]

    return {
        "text": lambda: dspy.Predict("question -> answer")(question=QUESTION).answer,
        "stream": stream,
        "structured": lambda: dspy.Predict(Extract)(text=FACT).person,
        "tools": lambda: dspy.ReAct("question -> answer", [get_weather], max_iters=2)(question=TASK).answer,
    }


def llm():
    entry = {"model_id": MODEL, "model_name": MODEL, "api_base": os.environ["OPENAI_BASE_URL"]}
    entry |= {"supports_schema": True, "supports_tools": True}
    Path(os.environ["LLM_USER_PATH"], "extra-openai-models.yaml").write_text(json.dumps([entry]))
    import llm

    model = llm.get_model(MODEL)
    return {
        "text": lambda: model.prompt(QUESTION, stream=False).text(),
        "stream": lambda: list(model.prompt(QUESTION)),
        "structured": lambda: json.loads(model.prompt(FACT, schema=Person).text()),
        "tools": lambda: model.chain(TASK, tools=[get_weather]).text(),
    }


def smolagents():
    from smolagents import OpenAIModel, ToolCallingAgent, tool

    model = OpenAIModel(MODEL)
    form = {"type": "json_schema", "json_schema": {"name": "Person", "schema": Person.model_json_schema()}}
    return {
        "text": lambda: model.generate(user(QUESTION)).content,
        "stream": lambda: [delta.content for delta in model.generate_stream(user(QUESTION))],
        "structured": lambda: json.loads(model.generate(user(FACT), response_format=form).content),
        "tools": lambda: ToolCallingAgent([tool(get_weather)], model, max_steps=3, verbosity_level=0).run(TASK),
    }


CLIENTS = {openai_chat: "openai", openai_responses: "openai", instructor: "instructor", langchain: "langchain"}
CLIENTS |= {pydantic_ai: "pydantic-ai-slim", litellm: "litellm", openai_agents: "openai-agents", dspy: "dspy"}
CLIENTS |= {llm: "llm", smolagents: "smolagents"}


def is_right(check, answer):
    if check in ("stream", "partial") and len(list(filter(None, answer))) < 2:
        return False
    match check:
        case "text":
            return "Paris" in answer
        case "stream":
            return "Paris" in "".join(filter(None, answer))
        case "structured" | "partial":
            return dict(answer[-1] if check == "partial" else answer) == {"name": "Jason", "age": 25}
    return "Paris" in cities_asked and "17" in str(answer)


def verdict(check, run, log):
    cities_asked.clear()
    try:
        answer = run()
        word = "yes" if is_right(check, answer) else "wrong"
    except Exception as error:
        answer, word = error, "raised"
    statuses = re.findall(r'" (\d{3}) ', log.read())
    return word if set(statuses) == {"200"} else "REFUSED", f"{len(statuses)} requests, {answer!r:.400}"


def only_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        raise OSError(f"a client tried to reach {arguments[0]}")


@contextlib.contextmanager
def serving(model, folder):
    """The server's URL, and its log, to be read as it grows."""
    command = [sys.executable, "-m", "minigen", "serve", "--model", model, "--port", "0", "--max-tokens", "128"]
    path = Path(folder, "log")
    with path.open("w") as output, subprocess.Popen(command, stderr=output) as server, path.open() as log:
        try:
            while not (found := re.search(r"http://127\.0\.0\.1:\d+/v1", path.read_text())):
                if server.poll() is not None:
                    sys.exit(path.read_text())
                time.sleep(0.1)
            yield found[0], log
        finally:
            server.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--only", nargs="+", metavar="CLIENT[:CHECK]")
    arguments = parser.parse_args()
    rows = [["Client", "Version", *CHECKS], ["---"] * (2 + len(CHECKS))]
    with tempfile.TemporaryDirectory() as folder, serving(arguments.model, folder) as (url, log):
        os.environ.update(QUIET, OPENAI_BASE_URL=url, OPENAI_API_KEY="unused", LLM_USER_PATH=folder)
        os.environ["DSPY_CACHEDIR"] = folder
        sys.addaudithook(only_loopback)
        for client, package in CLIENTS.items():
            name, cells = client.__name__, {}
            wanted = [check for check in CHECKS if not arguments.only or {name, f"{name}:{check}"} & {*arguments.only}]
            for check, run in client().items() if wanted else ():
                if check in wanted:
                    cells[check], details = verdict(check, run, log)
                    print(f"{name}:{check}: {cells[check]}: {details}", flush=True)
            if cells:
                rows.append([name, importlib.metadata.version(package), *(cells.get(check, "") for check in CHECKS)])
    print("", *(f"| {' | '.join(row)} |" for row in rows), sep="\n")
    sys.exit(any("REFUSED" in row for row in rows))


if __name__ == "__main__":
    main()
