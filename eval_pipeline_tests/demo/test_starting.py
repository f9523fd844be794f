import json
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import jsonschema
import pytest
import yaml

from eval_pipeline.cli.init import init
from eval_pipeline.cli.suites import validate
from eval_pipeline.errors import InvalidInputError
from eval_pipeline.suite.loading import load_suite_file
from eval_pipeline_tests.support.servers import wait_until


@pytest.fixture
def repository(tmp_path, monkeypatch):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    (tmp_path / "app.py").write_text("def answer(case):\n    return case['input']\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("options", "generation"),
    [
        ({}, {"model": "gpt-6-luna"}),
        ({"model": "llama3:8b", "judge": "claude-sonnet-5-5"}, {"model": "llama3:8b"}),
        ({"python": "app:answer"}, {"python": "app:answer"}),
        ({"command": "python app.py 'a: #b'"}, {"command": ["python", "app.py", "a: #b"]}),
        ({"http": "http://127.0.0.1:8000/ask"}, {"http": "http://127.0.0.1:8000/ask"}),
    ],
)
def test_init_writes_a_suite_that_validates(repository, capsys, options, generation):
    init("support", **options)
    validate()

    output = capsys.readouterr().out
    assert "evals run suites/support/suite.yaml" in output
    assert "support is valid" in output
    path = repository / "suites/support/suite.yaml"
    spec = load_suite_file(path)
    assert spec.generation.model_dump(include=set(generation)) == generation
    assert (spec.judge and spec.judge.model) == options.get("judge")
    schema = json.loads(path.with_name("suite.schema.json").read_text())
    jsonschema.validate(yaml.safe_load(path.read_text()), schema)


def test_init_in_a_subdirectory_writes_there(repository, monkeypatch, capsys):
    (repository / "src").mkdir()
    monkeypatch.chdir("src")
    init("support")
    assert load_suite_file(repository / "src/suites/support/suite.yaml").generation.root == "src"
    assert not (repository / "suites").exists()
    assert "evals validate suites/support/suite.yaml" in capsys.readouterr().out


def test_init_writes_nothing_when_one_file_exists(repository):
    existing = repository / "suites/support/cases.jsonl"
    existing.parent.mkdir(parents=True)
    existing.write_text("existing content")
    with pytest.raises(InvalidInputError, match=r"cases\.jsonl exists"):
        init("support")
    assert [path.read_text() for path in existing.parent.iterdir()] == ["existing content"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "../elsewhere"}, "cannot name a suite"),
        ({"model": "gpt-6-luna", "python": "app:answer"}, "--model and --python"),
        ({"command": "echo 'open"}, "cannot be split"),
        ({"command": ""}, "command"),
    ],
)
def test_init_refuses_bad_options_before_it_writes(repository, options, message):
    with pytest.raises(InvalidInputError, match=message):
        init(**options)
    assert not (repository / "suites").exists()


@pytest.mark.integration
def test_the_demo_is_isolated_from_the_user_configuration(tmp_path, provider):
    user_store = tmp_path / "theirs.db"
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path),
        "TMPDIR": str(tmp_path),
        "CI": "true",
        "EVALS_DATABASE_URL": f"sqlite:///{user_store}",
        "SLACK_WEBHOOK_URL": f"{provider.url}/slack",
    }
    evals = Path(sys.executable).with_name("evals")
    result = subprocess.run([evals, "demo"], cwd=tmp_path, env=env, capture_output=True, text=True)

    assert result.returncode == 0, result.stdout + result.stderr
    assert "evals serve" in result.stdout
    assert not user_store.exists()
    assert provider.requests == []

    (root,) = tmp_path.glob("evals-demo-*")
    del env["EVALS_DATABASE_URL"], env["CI"]
    shas = re.search(r"passed (\w+) and blocked (\w+)", result.stdout).groups()
    for sha, decision in zip(shas, ("pass", "block"), strict=True):
        gate = [evals, "gate", "suites/support/suite.yaml", "--sha", sha, "--json"]
        gate_output = subprocess.run(gate, cwd=root, env=env, capture_output=True).stdout
        assert json.loads(gate_output)["decision"] == decision
    assert "long_statement" in result.stdout
    assert "confirmed regression" in result.stdout


@pytest.mark.integration
def test_on_a_terminal_the_demo_opens_the_broken_cases_and_serves_until_interrupted(tmp_path):
    url_file = tmp_path / "url"
    for launcher in (tmp_path / "xdg-open", tmp_path / "open"):
        launcher.write_text(f'#!/bin/sh\nprintf %s "$1" > {url_file}\n')
        launcher.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "TMPDIR": str(tmp_path)}
    env["EVALS_UI_TOKEN"] = "the demo must ignore this token"
    controller, terminal = pty.openpty()
    os.set_blocking(controller, False)
    output = bytearray()

    def read_terminal():
        with suppress(BlockingIOError):
            while True:
                output.extend(os.read(controller, 65536))
        assert process.poll() is None, output.decode()

    command = [Path(sys.executable).with_name("evals"), "demo"]
    process = subprocess.Popen(command, env=env, stdin=terminal, stdout=terminal, stderr=terminal)
    try:
        url = wait_until(lambda: url_file.exists() and url_file.read_text(), check=read_terminal)
        page = httpx.get(url, timeout=60).text
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(controller)
        os.close(terminal)

    assert "The gate blocks" in page
    assert len(set(re.findall(r"long_statement_\w\w-\d+", page))) == 12
