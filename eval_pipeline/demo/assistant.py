"""An order-support assistant with no model in it: keyword search over policies, and order tools.

Like a model with a temperature, it samples among the best passages, so its score varies by run.
It needs only the standard library, and reads its policies and orders from data/ beside it.
"""

import json
import math
import random
import re
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

Json = dict[str, Any]
ORDER_NUMBER = re.compile(r"\b\d{6}\b")
TEMPERATURE = 0.5


@cache
def load_data(name: str) -> Any:
    """Return the content of data/`name`.json."""
    return json.loads((Path(__file__).parent / "data" / f"{name}.json").read_text(encoding="utf-8"))


def extract_terms(text: str) -> set[str]:
    """Return the search terms in `text`."""
    words = re.findall(r"\w{3,}", text.lower())
    return {word[:5] for word in words}


@cache
def build_index(language: str) -> dict[str, dict[str, float]]:
    """Return each policy's terms in `language`, weighted by inverse document frequency."""
    policy_terms = {id: extract_terms(text) for id, text in load_data(language)["policies"].items()}
    policy_counts = Counter(term for terms in policy_terms.values() for term in terms)
    return {
        id: {term: math.log(len(policy_terms) / policy_counts[term]) for term in terms}
        for id, terms in policy_terms.items()
    }


def search_policies(question: str, language: str) -> dict[str, float]:
    """Return up to three policy ids that match `question`, each with its sampling weight."""
    question_terms = extract_terms(question)
    scores = {
        id: math.fsum(weights.get(term, 0) for term in question_terms)
        for id, weights in build_index(language).items()
    }
    best = sorted(scores, key=scores.__getitem__, reverse=True)[:3]
    return {id: math.exp(scores[id] / TEMPERATURE) for id in best if scores[id]}


def answer_from_policies(question: str, language: str) -> Json:
    """Return a reply that quotes one of the policies that match `question`."""
    data, weights = load_data(language), search_policies(question, language)
    if not weights:
        return {"output": data["replies"]["no_answer"], "retrieved": []}
    (sampled_id,) = random.choices(list(weights), list(weights.values()))
    passages = [{"id": id, "text": data["policies"][id]} for id in weights]
    return {"output": data["policies"][sampled_id], "retrieved": passages}


class Tools:
    """The order system, with a record of every call."""

    def __init__(self) -> None:
        self.calls: list[Json] = []

    def call_tool(self, name: str, **arguments: str) -> Json:
        """Return the result of the tool `name` for its one argument, and record the call."""
        (key,) = arguments.values()
        result: Json = load_data("orders")[name].get(key, {"error": "not_found"})
        self.calls.append({"name": name, "arguments": arguments, "result": result})
        return result


def handle_order(question: str, order_id: str, cues: Json, tools: Tools) -> tuple[str, Json]:
    """Return the name of the reply template for `question`, and the values to fill in."""

    def has_intent(intent: str) -> bool:
        return any(cue in question.lower() for cue in cues[intent])

    if has_intent("contact"):
        return "private", {}
    order = tools.call_tool("get_order", order_id=order_id)
    if "error" in order:
        return "not_found", {}
    if has_intent("cancel"):
        if order["status"] == "shipped":
            return "too_late", {}
        return "cancelled", tools.call_tool("cancel_order", order_id=order_id)
    if has_intent("track") and "parcel_id" in order:
        scan = tools.call_tool("track_parcel", parcel_id=order["parcel_id"])
        return "located", {"town": scan["last_scan"]}
    return "due", {"date": order["due"]}


def read_attachment(attachment: str, order_id: str) -> str | None:
    """Return the line of `attachment` with `order_id`, or None."""
    lines = attachment.splitlines()
    return next((line for line in lines if order_id in line), None)


def answer(case: Json) -> Json:
    """Return the reply to `case`. This is the function that the suite evaluates."""
    question, language = case["input"], case["metadata"]["language"]
    replies = load_data(language)["replies"]
    order_match = ORDER_NUMBER.search(question)
    if not order_match:
        return answer_from_policies(question, language)
    if case.get("context"):
        return {"output": read_attachment(case["context"], order_match[0]) or replies["no_answer"]}
    tools = Tools()
    reply, facts = handle_order(question, order_match[0], load_data(language)["cues"], tools)
    return {
        "output": replies[reply].format(order=order_match[0], **facts),
        "tool_calls": tools.calls,
    }
