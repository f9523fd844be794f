"""Seeded pairs of an assertion or label, and an answer."""

import json
import re
from random import Random
from typing import Any, NamedTuple


class Pair(NamedTuple):
    # Disagreements are counted by form.
    form: str
    test: dict[str, Any]
    answer: str


WORDS = ["Lima", "Café", "Straße", "order 42", "a, b", "İzmir"]
TEXT_FORMS = ["{}", " {}\n", "{}\n", "It is {}.", "{}\r\nOK", "No idea.", "{} ٤٢", '"{}"']
PATTERNS = [r"^\w+$", r"\d+$", r"^.+OK", r"\bCaf\b", r"[\w ]+\.$", r"(?<c>a).*\k<c>", r"^[^\W]+\s$"]
TRANSFORMS = ["output.trim()", "output.toLowerCase()", "output.trim().toUpperCase()"]
JSON_FORMS = ["{}", "```json\n{}\n```", " {}\n", "Here: {}"]
DOCUMENTS = [
    {"city": "Lima", "count": 2},
    {"city": "Cusco", "count": 2.5, "tags": ["a", 1]},
    {"city": None, "count": True},
    {"city": "ana@example.com", "count": "2027-02-28"},
    {"city": "ana@example", "count": "2027-02-30"},
    ["Lima", 2],
]
SCHEMAS = [
    {"type": "object", "required": ["city"], "properties": {"count": {"type": "integer"}}},
    {"type": "object", "properties": {"city": {"type": "string", "format": "email"}}},
    {"type": "object", "properties": {"count": {"type": "string", "format": "date"}}},
    {"type": "object", "patternProperties": {"^c": {}}, "additionalProperties": False},
    {"type": "array", "items": [{"type": "string"}, {"type": "number"}]},
    "type: object\nrequired: [tags]",
]
EMBEDDED_FORMS = [
    "Here: {}. Done",
    "```json\n{}\n```",
    '{{"other": 1}} and {}',
    "{{ broken: [ }} {}",
    '{{"outer": {}}}',
    '{{"outer": {}',
    "{{city: Lima, count: 2}}",
    "{{'city': 'ana@example.com', 'count': 2027-02-28,}}",
    '{{"city": "http://a.b", // the city\n "count": 2}}',
    "{{city: no, tags: [1]}}",
    '{{"city": "Li',
    "Dear {{name}},",
    "[1, 2]",
    "}} {{",
    "No JSON",
]
DEFAULT_TEST = {"assert": [{"type": "not-icontains", "value": "no idea"}]}
TEMPLATES = {"lima": {"type": "contains", "value": "Lima"}}


def generate_text_assertion(random: Random, word: str) -> dict[str, Any]:
    kind = random.choice(
        [
            "levenshtein",
            "levenshtein",
            "equals",
            "contains",
            "icontains",
            "starts-with",
            "regex",
            "contains-any",
            "icontains-all",
        ]
    )
    value: Any = random.choice([word, word, word.lower(), word.upper(), "{{word}}"])
    if kind == "regex":
        value = random.choice(PATTERNS)
    elif kind.endswith(("-any", "-all")):
        value = random.choice([[value, "OK"], f"{value}, is", f'"{value}",OK'])
    assertion = {"type": random.choice(["", "", "not-"]) + kind, "value": value}
    if kind == "levenshtein":
        assertion["value"] += random.choice(["", "", "😀"])
        assertion |= random.choice([{}, *({"threshold": limit} for limit in range(3))])
    return assertion | ({"transform": random.choice(TRANSFORMS)} if random.random() < 0.3 else {})


def generate_json_assertion(random: Random) -> dict[str, Any]:
    assertion = random.choice(
        [
            {"type": "is-json"},
            {"type": "is-json", "value": random.choice(SCHEMAS)},
            {"type": "is-json", "value": random.choice(SCHEMAS)},
            {"type": "equals", "value": random.choice(DOCUMENTS[:2])},
            {
                "type": "equals",
                "value": "lima",
                "transform": "JSON.parse(output).city.toLowerCase()",
            },
            {"type": "equals", "value": 2, "transform": "JSON.parse(output)['count']"},
            {"type": "contains", "value": '"a",1', "transform": "JSON.parse(output).tags"},
        ]
    )
    return assertion | {"type": random.choice(["", "", "not-"]) + assertion["type"]}


def generate_promptfoo_pair(random: Random, index: int) -> Pair:
    word = random.choice(WORDS)
    spelling = random.choice([word, word, word.upper(), word.replace("é", "e\u0301")])
    answer = random.choice(TEXT_FORMS).format(spelling)
    test: dict[str, Any] = {"vars": {"index": index, "word": word}, "options": {}}
    members = [
        generate_text_assertion(random, word) | {"weight": random.choice([0, 1, 1, 2, 3])}
        for _ in range(3)
    ]
    threshold = random.choice([0.25, 0.5, 0.75, 1])
    form = random.choice(
        ["text"] * 4 + ["json", "contains-json"] * 3 + ["threshold", "assert-set", "$ref"]
    )
    if form == "json":
        document = json.dumps(random.choice(DOCUMENTS))
        answer = random.choice([*JSON_FORMS, "{}", "{}"]).format(document)
        test["assert"] = [generate_json_assertion(random)]
    elif form == "contains-json":
        answer = random.choice(EMBEDDED_FORMS).format(json.dumps(random.choice(DOCUMENTS)))
        assertion = {"type": random.choice(["", "", "not-"]) + form}
        test["assert"] = [assertion | random.choice([{}, {"value": random.choice(SCHEMAS)}])]
    elif form == "threshold":
        test |= {"assert": members, "threshold": threshold}
    elif form == "assert-set":
        test["assert"] = [{"type": "assert-set", "assert": members, "threshold": threshold}]
        test |= random.choice([{}, {"threshold": random.choice([0.6, 1])}])
    elif form == "$ref":
        test["assert"] = [{"$ref": "#/assertionTemplates/lima"}]
    else:
        test["assert"] = [generate_text_assertion(random, word)]
    if random.random() < 0.3:
        test["options"]["disableDefaultAsserts"] = True
    if random.random() < 0.15:
        test["options"]["transform"] = random.choice(TRANSFORMS)
    return Pair(form, test, answer)


# X is the selection, and Y an option outside it.
CHOICE_FORMS = [
    "ANSWER: X",
    "answer: x",
    "The second is cheaper. ANSWER: x",
    "Y is wrong.\n\nANSWER: X.",
    "ANSWER: Y\nOn reflection, no.\nANSWER: X",
    "ANSWER: **X**",
    "ANSWER: $X$",
    "ANSWER: A, B, C, D",
    "ANSWER: X or Y",
    "ANSWER: X and Y",
    "ANSWER: none",
    "**Answer:** X",
    "The answer is X.",
    "\\boxed{X}",
    "X",
    "ANSWER: X because it is cheaper",
]


def generate_choice_pair(random: Random, index: int) -> Pair:
    target = sorted(random.sample("ABCD", random.choice([1, 1, 2])))
    selection = random.choice([target, target, random.sample("ABCD", random.choice([1, 2]))])
    other = random.choice([letter for letter in "ABCD" if letter not in selection])
    written = random.choice([", ", ",", ""]).join(selection)
    form = random.choice(CHOICE_FORMS)
    replacements = {"X": written, "x": written.lower(), "Y": other}
    answer = re.sub(r"\b[XxY]\b", lambda match: replacements[match[0]], form)
    sample = {"id": str(index), "input": f"Question {index}", "choices": ["w", "x", "y", "z"]}
    return Pair(form, sample | {"target": random.choice([target, "".join(target)])}, answer)


# Each form, with the values that it writes for the integer N: the whole one, then a fragment.
NUMBER_FORMS = {
    "It is N.": lambda n: [n, n + 1],
    "3 boxes, so **N**": lambda n: [n, 3],
    "$N.50": lambda n: [n + 0.5, 50],
    "N,000": lambda n: [n * 1000, n],
    "-N": lambda n: [-n, n],
    "\u2212N": lambda n: [-n, n],
    "-$N": lambda n: [-n, n],
    "-\\$N": lambda n: [-n, n],
    "Ne3": lambda n: [n * 1000, 3],
    "N½": lambda n: [n + 0.5, n],
    "The share is N/4": lambda n: [n / 4, 4],
    "\\frac{N}{4}": lambda n: [n / 4, 4],
    "\\boxed{N}": lambda n: [n, n + 1],
    "N{,}000": lambda n: [n * 1000, 0],
    "N 500": lambda n: [n * 1000 + 500, 500],
    "N%": lambda n: [n, n + 1],
    "N million": lambda n: [n * 10**6, n],
    "N \\times 10^{3}": lambda n: [n * 1000, 3],
    "N km": lambda n: [n, n + 1],
    "Nkm": lambda n: [n, n + 1],
    "at 10:N": lambda n: [10, n],
    "N.00001": lambda n: [n + 0.00001, n],
}


def generate_number_pair(random: Random, index: int) -> Pair:
    form, number = random.choice(list(NUMBER_FORMS)), random.randint(11, 59)
    target = str(round(random.choice(NUMBER_FORMS[form](number)), 5))
    sample = {"id": str(index), "input": f"Question {index}", "target": target}
    return Pair(form, sample, form.replace("N", str(number)))
