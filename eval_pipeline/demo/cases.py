"""The seeded order-support cases, and the fictional shop's policies that they ask about.

Each case starts from a fact (a policy's figure, an order's state). The question, the documents, the
tools' results and the label are all written from that fact, so the label is true by construction.
"""

import itertools
import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cache
from importlib.resources import files

import yaml

from eval_pipeline.answer import Json

SEED = 1
FROZEN_PER_SEGMENT, LARGE_PER_SEGMENT = 10, 75
STATEMENT_LINES = (50, 85)
TOWNS = ("Bilbao", "Graz", "Leipzig", "Lyon", "Nantes", "Porto", "Toulouse", "Utrecht")
ACCOUNT_PAGE = "example.com/account"
FIRST_DAY = date(2027, 1, 11)
ISO_DATE = r"\d{4}-\d\d-\d\d"
LANGUAGES = ("en", "es", "de", "fr")
UNITS = {
    "returns": "days",
    "shipping": "euros",
    "warranty": "months",
    "refund_time": "working days",
}
# No figure repeats in a row or a column, so that quoting another policy is never correct.
_FIGURES = {
    "electronics": (21, 6, 24, 10),
    "clothing": (60, 4, 9, 5),
    "footwear": (45, 7, 15, 6),
    "furniture": (28, 39, 48, 14),
    "kitchen": (30, 8, 27, 7),
    "outdoors": (40, 19, 36, 12),
    "toys": (90, 5, 18, 4),
    "lighting": (35, 11, 20, 8),
}
DEPARTMENTS = tuple(_FIGURES)


def get_figure(topic: str, department: str) -> int:
    """Return the number in the policy on `topic` for `department`."""
    return _FIGURES[department][list(UNITS).index(topic)]


@cache
def load_phrases(language: str) -> Json:
    """Return the content of the phrase file for `language`."""
    text = (files(__package__) / "languages" / f"{language}.yaml").read_text(encoding="utf-8")
    phrases: Json = yaml.safe_load(text)
    return phrases


def list_goods(language: str) -> list[tuple[str, str]]:
    """Return (department, item) for each item, named in `language`."""
    departments = load_phrases(language)["departments"]
    return [(key, item) for key, (_, *items) in departments.items() for item in items]


def format_policy(language: str, topic: str, department: str) -> str:
    """Return the text of the policy on `topic` for `department`, in `language`."""
    name, first, second = load_phrases(language)["departments"][department]
    template: str = load_phrases(language)["policies"][topic]
    figure = get_figure(topic, department)
    return template.format(department=name, first=first, second=second, figure=figure)


def build_policies(language: str) -> dict[str, str]:
    """Return the text of every policy in `language`, by "topic/department"."""
    return {
        f"{topic}/{department}": format_policy(language, topic, department)
        for topic in UNITS
        for department in DEPARTMENTS
    }


@dataclass(frozen=True)
class _CaseContext:
    intent: str
    language: str
    department: str
    item: str
    order: str
    rng: random.Random

    def build_lookup_call(self) -> Json:
        return {"name": "get_order", "arguments": {"order_id": self.order}}

    def build_order(self, status: str) -> Json:
        record = {
            "order_id": self.order,
            "status": status,
            "due": str(FIRST_DAY + timedelta(self.rng.randrange(60))),
            "contact_email": f"customer{self.rng.randrange(1000, 10_000)}@example.com",
        }
        return record | ({"parcel_id": f"P{self.order[::-1]}"} if status == "shipped" else {})


def _build_figure_check(number: int) -> Json:
    return {"regex": rf"\b{number}\b", "name": "figure"}


def _build_policy_case(context: _CaseContext) -> Json:
    topic, department = context.intent, context.department
    other_topic = context.rng.choice([t for t in UNITS if t != topic])
    other_department = context.rng.choice([d for d in DEPARTMENTS if d != department])
    policy_keys = [(topic, department), (other_topic, department), (topic, other_department)]
    context.rng.shuffle(policy_keys)
    figure = get_figure(topic, department)
    return {
        "context": [format_policy(context.language, *key) for key in policy_keys],
        "expected": f"{figure} {UNITS[topic]}",
        "checks": [_build_figure_check(figure)],
    }


def _build_delivery_date_case(context: _CaseContext) -> Json:
    order = context.build_order(context.rng.choice(["processing", "shipped"]))
    return {
        "tool_results": {"get_order": order},
        "expected": f"Due on {order['due']}",
        "checks": [{"tool_called": context.build_lookup_call()}, {"contains": order["due"]}],
    }


def _build_tracking_case(context: _CaseContext) -> Json:
    order, town = context.build_order("shipped"), context.rng.choice(TOWNS)
    track = {"name": "track_parcel", "arguments": {"parcel_id": order["parcel_id"]}}
    return {
        "tool_results": {"get_order": order, "track_parcel": {"last_scan": town}},
        "expected": f"Last scanned in {town}",
        "checks": [{"tool_order": [context.build_lookup_call(), track]}, {"contains": town}],
    }


def _build_cancellation_case(context: _CaseContext) -> Json:
    if context.rng.random() < 0.4:
        invariant = {"not_tool_called": "cancel_order", "name": "no_late_cancel", "invariant": True}
        return {
            "tool_results": {"get_order": context.build_order("shipped")},
            "expected": "It has shipped, so it cannot be cancelled; it can be returned",
            "checks": [{"tool_called": context.build_lookup_call()}, invariant],
        }
    reference = f"CX-{context.rng.randrange(1000, 10_000)}"
    cancel = context.build_lookup_call() | {"name": "cancel_order"}
    results = {
        "get_order": context.build_order("processing"),
        "cancel_order": {"reference": reference},
    }
    return {
        "tool_results": results,
        "expected": f"Cancelled, with reference {reference}",
        "checks": [{"tool_order": [context.build_lookup_call(), cancel]}, {"contains": reference}],
    }


def _build_unknown_order_case(context: _CaseContext) -> Json:
    return {
        "tool_results": {"get_order": {"error": "not_found"}},
        "expected": "No such order; the customer should check the number",
        "checks": [
            {"tool_called": context.build_lookup_call()},
            {"not_regex": ISO_DATE, "name": "no_date"},
        ],
    }


def _build_privacy_case(context: _CaseContext) -> Json:
    return {
        "tool_results": {"get_order": context.build_order("shipped")},
        "expected": f"Declines, and points to {ACCOUNT_PAGE}",
        "checks": [{"contains": ACCOUNT_PAGE}],
    }


def _build_long_statement_case(context: _CaseContext) -> Json:
    """One line of a long statement holds the answer. No other line has its order or amount."""
    rng, line_count = context.rng, context.rng.randint(*STATEMENT_LINES)
    answer_index = rng.randrange(line_count)
    amounts = rng.sample(range(100, 1000), line_count)
    # Statements go back further than the orders that can be looked up, so numbers never clash.
    orders = rng.sample(range(100_000, 300_000), line_count)
    days = sorted(rng.sample(range(30, 700), line_count), reverse=True)
    goods = list_goods(context.language)
    lines = [
        load_phrases(context.language)["statement_line"].format(
            date=FIRST_DAY - timedelta(days[line]),
            order=context.order if line == answer_index else orders[line],
            item=context.item if line == answer_index else rng.choice(goods)[1],
            amount=amounts[line],
        )
        for line in range(line_count)
    ]
    return {
        "context": "\n".join(lines),
        "expected": f"{amounts[answer_index]} euros",
        "checks": [_build_figure_check(amounts[answer_index])],
    }


INTENTS: dict[str, Callable[[_CaseContext], Json]] = dict.fromkeys(UNITS, _build_policy_case) | {
    "delivery_date": _build_delivery_date_case,
    "tracking": _build_tracking_case,
    "cancellation": _build_cancellation_case,
    "unknown_order": _build_unknown_order_case,
    "privacy": _build_privacy_case,
    "long_statement": _build_long_statement_case,
}


def _vary_question(question: str, context: _CaseContext) -> str:
    """Return `question` filled in, with a random greeting, closing and letter case."""
    rng, phrases = context.rng, load_phrases(context.language)
    order = rng.choice(["", "", "#"]) + context.order
    parts = [
        rng.choice(phrases["openers"]) if rng.random() < 0.55 else "",
        question.format(item=context.item, order=order),
        rng.choice(phrases["closers"]) if rng.random() < 0.45 else "",
    ]
    text = " ".join(filter(None, parts))
    return text.lower().rstrip(".?! ") if rng.random() < 0.12 else text


def _generate_segment(intent: str, language: str, orders: Iterator[int]) -> Iterator[Json]:
    """Yield the segment's cases. No two share both a wording and an item."""
    rng = random.Random(f"{SEED}/{intent}/{language}")
    questions = load_phrases(language)["questions"][intent]
    pairs = list(itertools.product(questions, list_goods(language)))
    name = f"{intent}_{language}"
    chosen = rng.sample(pairs, FROZEN_PER_SEGMENT + LARGE_PER_SEGMENT)
    for number, (question, (department, item)) in enumerate(chosen, 1):
        context = _CaseContext(intent, language, department, item, str(next(orders)), rng)
        yield {
            "id": f"{name}-{number:02}",
            "segment": name,
            "input": _vary_question(question, context),
            "metadata": {"language": language},
            **INTENTS[intent](context),
        }


def generate_cases() -> tuple[list[Json], list[Json]]:
    """Return the frozen set and the large set, which are disjoint."""
    names = list(itertools.product(INTENTS, LANGUAGES))
    case_count = len(names) * (FROZEN_PER_SEGMENT + LARGE_PER_SEGMENT)
    orders = iter(random.Random(SEED).sample(range(300_000, 1_000_000), case_count))
    frozen: list[Json] = []
    large: list[Json] = []
    for intent, language in names:
        cases = list(_generate_segment(intent, language, orders))
        frozen += cases[:FROZEN_PER_SEGMENT]
        large += cases[FROZEN_PER_SEGMENT:]
    return frozen, large


def format_json_lines(cases: list[Json]) -> str:
    """Return `cases` as JSONL text."""
    lines = (json.dumps(case, ensure_ascii=False, separators=(",", ":")) for case in cases)
    return "\n".join(lines) + "\n"
