"""Scripted judge replies."""

import json
import re

from eval_pipeline_tests.support.provider import Say


def list_shown_answers(request):
    return re.findall(r"<(?:first|second)_answer-\w+>\n(.*)\n", request.prompt)


def build_verdict(word):
    return Say(json.dumps({"reason": "Compared.", "verdict": word}))


def prefer_answer_with(word):
    return lambda request: build_verdict(
        "first" if word in list_shown_answers(request)[0] else "second"
    )
