"""Runs the tool-agent example through real SDKs and writes OTLP JSON with real instrumentations.

    python -m eval_pipeline_tests.traffic.traced_agent OUTPUT_DIRECTORY

Each subdirectory gets the traces of one setup. conversations.json holds what took place. The fake
provider plays the model with the example's own rules. Instrumentations patch the SDKs globally, so
this runs in a process of its own.
"""

import importlib
import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import anthropic
import openai
import yaml
from openinference.instrumentation import OITracer, TraceConfig, get_retriever_attributes
from openinference.instrumentation.openai import OpenAIInstrumentor as OpenInferenceInstrumentor
from opentelemetry import trace
from opentelemetry.exporter.otlp.json.file.log_exporter import FileLogExporter
from opentelemetry.exporter.otlp.json.file.trace_exporter import FileSpanExporter
from opentelemetry.instrumentation.genai.openai import OpenAIInstrumentor as GenAIInstrumentor
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import SimpleLogRecordProcessor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.util.genai.handler import TelemetryHandler

from eval_pipeline_tests.support.provider import FakeProvider, Say

EXAMPLE = Path(__file__).parents[2] / "examples/tool_agent"
sys.path += [str(EXAMPLE), str(EXAMPLE / "vendor")]
agent = importlib.import_module("agent")

SYSTEM_PROMPT = "You handle refunds."
PASSAGE = {"id": "policy-1", "content": "Refunds are possible for 30 days."}
SCHEMA = {"type": "object", "properties": {"order": {"type": "string"}}}
# Name to convention, API, content mode, and whether tools and retrieval have spans of their own.
SETUPS = {
    "genai-chat": ("genai", "chat", "SPAN_ONLY", True),
    "genai-responses": ("genai", "responses", "SPAN_ONLY", False),
    "genai-events": ("genai", "chat", "EVENT_ONLY", False),
    "genai-no-content": ("genai", "chat", "NO_CONTENT", False),
    "openinference-chat": ("openinference", "chat", "", True),
    "openinference-responses": ("openinference", "responses", "", False),
    "anthropic-sdk": ("anthropic", "messages", "", False),
}


def call_chat(client, messages, run_tool):
    tools = [
        {"type": "function", "function": {"name": n, "parameters": SCHEMA}} for n in agent.TOOLS
    ]
    prompt = [{"role": "system", "content": SYSTEM_PROMPT}, *messages]
    reply = client.chat.completions.create(model="gpt-4o-mini", messages=prompt, tools=tools)
    message = reply.choices[0].message
    messages.append(
        message.model_dump(include={"role", "content", "tool_calls"}, exclude_none=True)
    )
    for call in message.tool_calls or ():
        result = run_tool(call.id, call.function.name, json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return None if message.tool_calls else message.content


def call_responses(client, messages, run_tool):
    tools = [
        {"type": "function", "name": name, "parameters": SCHEMA, "strict": False}
        for name in agent.TOOLS
    ]
    reply = client.responses.create(
        model="gpt-4o-mini", instructions=SYSTEM_PROMPT, input=messages, tools=tools
    )
    messages += [item.model_dump(exclude_none=True) for item in reply.output]
    calls = [item for item in reply.output if item.type == "function_call"]
    for call in calls:
        result = run_tool(call.call_id, call.name, json.loads(call.arguments))
        messages.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    return None if calls else reply.output_text


def call_messages(client, messages, run_tool):
    tools = [{"name": name, "input_schema": SCHEMA} for name in agent.TOOLS]
    reply = client.messages.create(
        model="claude-haiku-4-5",
        max_tokens=200,
        system=SYSTEM_PROMPT,
        messages=messages,
        tools=tools,
    )
    blocks = [block.model_dump(exclude_none=True) for block in reply.content]
    messages.append({"role": "assistant", "content": blocks})
    results = [
        {"type": "tool_result", "tool_use_id": b.id, "content": run_tool(b.id, b.name, b.input)}
        for b in reply.content
        if b.type == "tool_use"
    ]
    if results:
        messages.append({"role": "user", "content": results})
    return None if results else reply.content[0].text


class TracedAgent:
    """The example's tool loop, with the setup called `name`. It writes under `directory`."""

    def __init__(self, name, directory, provider):
        self.convention, api, content_mode, self.has_step_spans = SETUPS[name]
        self.call_model = globals()[f"call_{api}"]
        os.environ["OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"] = content_mode
        directory.mkdir()
        self.tracers, loggers = TracerProvider(), LoggerProvider()
        exporter = FileSpanExporter(directory / "spans.jsonl")
        self.tracers.add_span_processor(SimpleSpanProcessor(exporter))
        if content_mode == "EVENT_ONLY":
            exporter = FileLogExporter(directory / "logs.jsonl")
            loggers.add_log_record_processor(SimpleLogRecordProcessor(exporter))
        self.providers = {"tracer_provider": self.tracers, "logger_provider": loggers}
        self.tracer = OITracer(self.tracers.get_tracer("shop"), TraceConfig())
        self.handler = TelemetryHandler(**self.providers)
        self.client = anthropic.Anthropic() if api == "messages" else openai.OpenAI()
        provider.intercept = self.choose_reply

    @contextmanager
    def instrument(self):
        if self.convention == "anthropic":
            trace.set_tracer_provider(self.tracers)
            yield
            return
        instrumentor = (
            GenAIInstrumentor() if self.convention == "genai" else OpenInferenceInstrumentor()
        )
        instrumentor.instrument(**self.providers)
        yield
        instrumentor.uninstrument()

    def choose_reply(self, _request):
        step = agent.choose_step(" ".join(self.user_texts), self.calls)
        return Say(step) if isinstance(step, str) else Say(tool_calls=[step])

    def run_tool(self, call_id, name, arguments):
        result = agent.TOOLS[name](**arguments)
        self.calls.append({"name": name, "arguments": arguments, "result": result})
        if self.has_step_spans and self.convention == "genai":
            with self.handler.tool(name, tool_call_id=call_id) as invocation:
                invocation.arguments, invocation.tool_result = arguments, result
        elif self.has_step_spans:
            self.tracer.tool(agent.TOOLS[name], name=name)(**arguments)
        return json.dumps(result)

    def retrieve_passage(self):
        if self.convention == "genai":
            with self.handler.retrieval(data_source_id="policies") as invocation:
                invocation.documents = [PASSAGE]
        else:
            attributes = get_retriever_attributes(documents=[PASSAGE])
            self.tracer.start_span(
                "search", openinference_span_kind="retriever", attributes=attributes
            ).end()

    def run_conversation(self, turns):
        """Yield the conversation, answer and tool calls of each of `turns`, one trace each."""
        messages, conversation, self.user_texts = [], [], []
        for text in turns:
            self.user_texts.append(text)
            self.calls, output = [], None
            messages.append({"role": "user", "content": text})
            conversation.append({"role": "user", "content": text})
            with self.tracers.get_tracer("shop").start_as_current_span("POST /chat"):
                if self.has_step_spans:
                    self.retrieve_passage()
                while output is None:
                    output = self.call_model(self.client, messages, self.run_tool)
            yield {"conversation": list(conversation), "output": output, "tool_calls": self.calls}
            conversation.append({"role": "assistant", "content": output})


def main(output_directory):
    cases = yaml.safe_load((EXAMPLE / "suites/refunds/cases.yaml").read_text())
    conversations = {}
    with FakeProvider() as provider:
        os.environ.update(provider.env, ANTHROPIC_OPEN_TELEMETRY_TRACES_CONTENT_MODE="content")
        for name in SETUPS:
            traced_agent = TracedAgent(name, output_directory / name, provider)
            with traced_agent.instrument():
                conversations[name] = [
                    turn
                    for case in cases
                    for turn in traced_agent.run_conversation(
                        [case["input"], *case.get("turns", ())]
                    )
                ]
    (output_directory / "conversations.json").write_text(json.dumps(conversations))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
