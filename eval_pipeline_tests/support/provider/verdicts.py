"""The judge's reply, in whatever form the request asks for."""

import json
import re
from typing import Any

from eval_pipeline_tests.support.provider.recorded import Json, Recorded
from eval_pipeline_tests.support.provider.script import Say

PASS_WORDS = {"pass", "passed", "yes", "correct", "true", "c", "met"}
FAIL_WORDS = {"fail", "failed", "no", "incorrect", "false", "i", "not_met", "unmet"}
ABSTENTION = re.compile(r"do not know|has no article")


def fill(schema: Json, root: Json, passed: bool) -> Any:
    """A value of `schema` that says pass or fail."""
    if "$ref" in schema:
        return fill(root["$defs"][schema["$ref"].rsplit("/", 1)[1]], root, passed)
    if "anyOf" in schema:
        return fill(schema["anyOf"][0], root, passed)
    if "enum" in schema and schema.get("type") in ("integer", "number"):
        return (max if passed else min)(schema["enum"])
    if "enum" in schema:
        words = PASS_WORDS if passed else FAIL_WORDS
        return next((v for v in schema["enum"] if str(v).lower() in words), schema["enum"][0])
    kind = schema.get("type")
    match next(k for k in kind if k != "null") if isinstance(kind, list) else kind:
        case "object":
            return {k: fill(v, root, passed) for k, v in schema.get("properties", {}).items()}
        case "array":
            return [fill(schema.get("items", {}), root, passed)]
        case "boolean":
            return passed
        case "number" | "integer":
            return schema.get("maximum", 1) if passed else schema.get("minimum", 0)
    return "The answer meets the rubric." if passed else "The answer misses the rubric."


def read_block(request: Recorded, name: str) -> str:
    """Return the text of the tagged block `name` in `request`, or "" if there is none."""
    match = re.search(rf"<{name}-(\w+)>\n(.*)\n</{name}-\1>", request.prompt, re.DOTALL)
    return match[2] if match else ""


def extract_words(text: str) -> set[str]:
    """Return the words of `text` in lower case, without citation marks."""
    return set(re.findall(r"\w+", re.sub(r"\[.*?\]", "", text).lower()))


def grade_retrieval(reply: Json, request: Recorded) -> None:
    """Fill in the claims and the relevant passages of `reply` by word overlap in `request`.

    A sentence is a claim, and is supported if one passage has all its words. A passage is relevant
    if it shares a word of five or more letters with the input.
    """
    passages = [
        extract_words(each["text"]) for each in json.loads(read_block(request, "retrieved"))
    ]
    if "claims" in reply:
        reply["claims"] = [
            {"claim": sentence, "supported": any(words <= passage for passage in passages)}
            for sentence in re.split(r"(?<=[.!?])\s+", read_block(request, "answer"))
            if (words := extract_words(sentence)) and not ABSTENTION.search(sentence)
        ]
    else:
        keywords = {word for word in extract_words(read_block(request, "input")) if len(word) > 4}
        reply["relevant_passages"] = [
            number for number, passage in enumerate(passages, 1) if keywords & passage
        ]


def build_verdict(request: Recorded) -> Say:
    passed = "ANSWER-BAD" not in request.prompt
    if schema := request.schema:
        verdict = fill(schema, schema, passed)
        for reply in verdict.values() if isinstance(verdict, dict) else ():
            if isinstance(reply, dict) and reply.keys() & {"claims", "relevant_passages"}:
                grade_retrieval(reply, request)
        return Say(json.dumps(verdict))
    if tool := request.forced_tool:
        schema = tool["input_schema"]
        return Say(tool_calls=[(tool["name"], fill(schema, schema, passed))])
    if "GRADE:" in request.prompt:
        return Say(f"Checked.\nGRADE: {'C' if passed else 'I'}")
    return Say(json.dumps({"reason": "Checked.", "pass": passed, "score": int(passed)}))
