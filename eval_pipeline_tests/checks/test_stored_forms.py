"""Digests, fingerprints and stored documents of every check type and option are pinned."""

import hashlib
import json

from eval_pipeline.checks.parsing import parse_check
from eval_pipeline_tests.suite.fixtures import JUDGE, build_suite

TEXT_OPTIONS = {"weight": 2, "transform": ["trim"], "verbatim": True, "ignore_case": True}
CHECKS = [
    "equals",
    {"not_contains": ["a", "b"], "name": "polite", "hazard": True, "tolerance": 0},
    *(
        {name: "a", **TEXT_OPTIONS}
        for name in ("equals", "contains_any", "contains_all", "starts_with", "ends_with")
    ),
    {"regex": "(a)", "transform": ["lower"], "extract": "last", "ignore_case": True},
    {"number": 7, "relative_tolerance": 0.1, "tolerance": 1, "extract": "first"},
    {"choice": ["x", "y"], "alternatives": True, "options": ["x", "y"], "extract": "last"},
    {"fuzzy": "a", "transform": ["json:a.0"], "threshold": 0.5, "ignore_case": True},
    {"type": "is-json", "verbatim": True, "invariant": True},
    {"json_equals": {"a": 1}, "verbatim": True},
    {"json_schema": {"type": "object"}},
    {"json_schema": "shape.json"},
    {"tool_called": "a", "times": 1, "arguments": {"id": 7}, "weight": 3},
    {"tool_calls": []},
    {"tool_order": ["a", {"name": "b"}], "negate": True},
    {"max_steps": 2},
    {"retrieved": ["p"], "weight": 2, "threshold": 0.5},
    "citations",
    {"latency": 2},
    {"cost": 0.01},
    {"python": "rules.py:accept", "timeout_s": 5, "arguments": {"limit": 3}},
    {"rubric": "Polite"},
    {"weighted": ["equals", {"number": 7, "weight": 2}], "threshold": 0.5},
    {"unconverted": "javascript"},
]
FILES = {"shape.json": '{"type": "array"}', "rules.py": "def accept(output, limit): return True\n"}


def test_stored_forms_of_all_check_types_are_stable(tmp_path):
    cases = [{"id": "a", "input": "q", "expected": "a", "checks": CHECKS}]
    suite = build_suite(tmp_path, cases, FILES, checks=CHECKS, judge=JUDGE)
    [(ref, case)] = suite.dataset.iter_cases()
    # The keys are not sorted, so the hash covers their order.
    document = json.dumps(case.model_dump(mode="json", exclude_defaults=True))
    assert hashlib.sha256(document.encode()).hexdigest()[:16] == "30dcf7841a1004d6"
    assert ref.digest[:16] == "96f83890be45db7a"
    assert suite.instrument.fingerprint == "a13c1125b5d41131"
    assert suite.instrument.lock_fingerprint == "d732a9e6f27647d2"


def test_a_stored_check_parses_to_an_equal_check():
    checks = [parse_check(written) for written in CHECKS]
    assert [parse_check(check.dump_non_defaults()) for check in checks] == checks
