import json
import os
import py_compile
import sys

import pytest

from eval_pipeline.answer import Passage, ToolCall, Usage
from eval_pipeline.errors import (
    ApplicationError,
    InvalidInputError,
    RunStoppedError,
    ThrottledError,
)
from eval_pipeline.suite.case import Case
from eval_pipeline_tests.targets.harness import list_outputs, request_answer

ECHO = "def answer(case): return case['input']\n"


def test_the_function_gets_the_case_and_variables_but_no_label_or_credentials(app, monkeypatch):
    monkeypatch.setenv("EVALS_DATABASE_URL", "sqlite://")
    monkeypatch.setenv("SLACK_BOT_TOKEN", "not-for-the-application")
    source = """
        import os
        def answer(case):
            names = ("EVALS_DATABASE_URL", "SLACK_BOT_TOKEN", "REGION")
            return {"output": [case, [os.environ.get(name) for name in names]]}
    """
    target = app.create_function_target(
        source, env={"REGION": "eu"}, replay=lambda id: [Passage(id, "stored")]
    )
    [answer] = request_answer(target, Case(id="a", input="¿qué?\u2028", expected="label"))
    request = {"id": "a", "input": "¿qué?\u2028", "context": None, "metadata": {}}
    replayed = {"retrieved": [{"id": "a", "text": "stored"}]}
    assert json.loads(answer.output) == [request | replayed, [None, None, "eu"]]


@pytest.mark.parametrize(
    "source",
    [
        "def answer(case): barrier.wait(20); return case['input']",
        "async def answer(case): await asyncio.to_thread(barrier.wait, 20); return case['input']",
        "def answer(case): return asyncio.to_thread(lambda: [barrier.wait(20), case['input']][1])",
    ],
)
def test_sixty_four_calls_run_concurrently(app, source):
    inputs = [str(n) for n in range(64)]
    target = app.create_function_target(
        f"import asyncio, threading\nbarrier = threading.Barrier(64)\n{source}"
    )
    assert list_outputs(request_answer(target, *inputs)) == inputs


def test_printing_and_reading_input_cannot_corrupt_results(app):
    source = """
        import os, subprocess, sys
        print("importing", end="")
        def answer(case):
            print('{"call": 1, "reply": "forged", "files": []}' * 5000)
            os.write(1, b"\\xff")
            subprocess.run("echo child; cat", shell=True)
            return case["input"] + sys.stdin.read()
    """
    assert list_outputs(request_answer(app.create_function_target(source), "a", "b" * 300_000)) == [
        "a",
        "b" * 300_000,
    ]


def test_a_conversation_makes_one_call_per_turn_and_sums_usage(app):
    source = """
        def answer(case):
            n = 1 if isinstance(case["input"], str) else len(case["input"])
            return {"output": f"saw {n}", "tool_calls": [f"tool{n}"], "cost_usd": 0.25,
                    "usage": {"prompt_tokens": n, "completion_tokens": 2}, "retrieved": ["same"]}
    """
    [answer] = request_answer(
        app.create_function_target(source), Case(id="a", input="one", turns=["two", "three"])
    )
    assert [m["content"] for m in answer.transcript] == ["one", "saw 1", "two", "saw 3", "three"]
    assert (answer.output, answer.usage, answer.cost_usd) == ("saw 5", Usage(9, 6), 0.75)
    assert answer.tool_calls == [ToolCall("tool1"), ToolCall("tool3"), ToolCall("tool5")]
    assert answer.retrieved == [Passage(None, "same")]


def test_return_values_are_data_or_an_error(app):
    source = """
        import dataclasses, datetime, sys
        Order = dataclasses.make_dataclass("Order", ["due"])
        def answer(case): return eval(case["input"])
    """
    expected = {
        "{'output': Order(datetime.date(2030, 1, 2))}": '{"due": "2030-01-02"}',
        "{'output': 'ok', 'tool_calls': [{'name': 't', 'result': object()}]}": "ok",
        "'half \\ud83d'": "half ?",
        "{'try_later': 2}": ThrottledError,
        "None": ApplicationError,
        "(word for word in 'streamed')": ApplicationError,
        "{'output': object()}": ApplicationError,
        "'x' * 10_000_001": ApplicationError,
        "'é' * 4_000_000": "é" * 4_000_000,
        "sys.exit(0)": ApplicationError,
        "__import__('an_uninstalled_package')": RunStoppedError,
    }
    assert list_outputs(request_answer(app.create_function_target(source), *expected)) == list(
        expected.values()
    )


def test_an_exception_names_the_line_that_raised_it(app):
    [error] = request_answer(
        app.create_function_target("def answer(case):\n    return case['absent']"), "a"
    )
    assert str(error).startswith("KeyError: 'absent'\n  File \"app.py\", line 2, in answer")


@pytest.mark.parametrize(
    ("source", "failure", "message"),
    [
        ("def other(case): pass", InvalidInputError, "app has no function answer"),
        ("exec('def answer(:')", ApplicationError, "SyntaxError"),
        ("import os; os._exit(3)", ApplicationError, "status 3"),
        ("import helpers.removed", ApplicationError, "helpers.removed"),
        ("import os; os.environ['ABSENT_API_KEY']", RunStoppedError, "key is missing"),
        ("import an_uninstalled_package", RunStoppedError, "generation.setup"),
    ],
)
def test_a_failed_import_is_tried_once_and_fails_every_draw(app, source, failure, message):
    app.write({"helpers/__init__.py": "open('imports', 'a').write('x')"})
    results = request_answer(app.create_function_target(f"import helpers\n{source}"), *"abc")
    assert list_outputs(results) == [failure] * 3
    assert all(message in str(result) for result in results)
    assert (app.root / "imports").read_text() == "x"


def test_a_wrong_module_or_interpreter_is_named(app):
    [absent] = request_answer(app.create_target(python="absent.module:answer"), "a")
    assert isinstance(absent, InvalidInputError) and "no module absent.module" in str(absent)
    for interpreter in (".venv/bin/python", "false"):
        [stopped] = request_answer(app.create_function_target(ECHO, interpreter=interpreter), "a")
        assert isinstance(stopped, RunStoppedError) and "generation.interpreter" in str(stopped)


def test_bytecode_is_neither_trusted_nor_written(app):
    target = app.create_function_target("import helper\ndef answer(case): return 'old'")
    source, compiled = app.root / "app.py", app.root / "__pycache__"
    py_compile.compile(source, compiled / f"app.{sys.implementation.cache_tag}.pyc")
    times = source.stat()
    app.write({"app.py": source.read_text().replace("old", "new"), "helper.py": ""})
    os.utime(source, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert list_outputs(request_answer(target, "a")) == ["new"]
    assert len(list(compiled.iterdir())) == 1


def test_a_connection_bound_to_the_main_thread_works(app):
    source = """
        import sqlite3, time
        orders = sqlite3.connect(":memory:")
        def answer(case):
            time.sleep(0.02)
            return orders.execute("select ?", [case["input"]]).fetchone()[0]
    """
    assert list_outputs(request_answer(app.create_function_target(source), *"abc")) == list("abc")


def test_the_checkout_takes_precedence_over_an_editable_install(app):
    sha = app.commit({"src/shop/__init__.py": "def answer(case): return 'committed'"})
    app.write({"src/shop/__init__.py": ECHO})
    with app.repository.checkout(sha) as directory:
        editable = {"PYTHONPATH": str(app.root / "src")}
        target = app.create_target(directory, sha, python="shop:answer", env=editable)
        assert (list_outputs(request_answer(target, "edited")), target.unverified) == (
            ["committed"],
            None,
        )


@pytest.mark.parametrize("function", ["shop:answer", "app:answer"])
def test_code_from_the_working_tree_leaves_a_commit_unverified(app, function):
    lazy = "def answer(case):\n    import shop\n    return shop.answer(case)"
    sha = app.commit({"app.py": lazy, "packages/shop.py": ECHO})
    with app.repository.checkout(sha) as directory:
        # As an editable install does. A PYTHONPATH entry in the working tree would be redirected.
        finder = f"import sys; sys.path.append({str(app.root / 'packages')!r})"
        app.write({"site/sitecustomize.py": finder})
        editable = {"PYTHONPATH": str(app.root / "site")}
        target = app.create_target(directory, sha, python=function, env=editable)
        assert list_outputs(request_answer(target, "a")) == ["a"]
        assert "packages/shop.py, which is outside" in target.unverified


@pytest.mark.parametrize(("ignored", "verified"), [("local.py", False), ("*.log", True)])
def test_an_ignored_module_leaves_the_working_tree_unverified(app, ignored, verified):
    app.commit({".gitignore": ignored, "app.py": "from local import answer", "local.py": ECHO})
    target = app.create_target(python="app:answer")
    assert list_outputs(request_answer(target, "a")) == ["a"]
    assert target.unverified is None if verified else "local.py" in target.unverified
