"""Secrets reach no output, while names and ordinary answers stay intact."""

import json

import pytest

from eval_pipeline.store.draws import read_generations
from eval_pipeline_tests.support.project import SUITE

pytestmark = pytest.mark.integration

APPLICATION = """
import os, pathlib

def answer(case):
    question = case["input"]
    if question == "dotenv":
        raise ValueError(pathlib.Path("service/.env").read_text())
    if question.startswith("$"):
        raise ValueError(f"login failed with {os.environ[question[1:]]!r}")
    if question.startswith("raise"):
        raise ValueError(question.replace("PASSWORD", "unlisted" + "-7741"))
    return question
"""


def write_application(project, questions, env=None, **sections):
    project.write("app.py", APPLICATION)
    cases = [{"id": f"case-{n}", "input": question} for n, question in enumerate(questions)]
    generation = {"python": "app:answer"} | ({"env": env} if env else {})
    defaults = {"judge": None, "checks": [{"type": "not_contains", "value": "sorry"}]}
    project.write_suite(cases, generation=generation, **defaults | sections)


def read_state_files(project):
    """The bytes of the store and of Dagster's databases and logs."""
    paths = (project.root / ".evals").rglob("*")
    return b"".join(path.read_bytes() for path in paths if path.is_file()).decode(errors="replace")


def test_secrets_that_an_exception_echoes_appear_nowhere(project):
    secrets = [
        "gen-4f9a1c77",
        "swordfish",
        "hunter2",
        "dot-91b3e5d0",
        "q8Zr41xx07",
        "unlisted-7741",
    ]
    project.set_environment(DB_PASS=secrets[1], SMTP_PWD=secrets[2])
    project.set_environment(SEARCH_URL=f"https://search.example.com/v1?limit=5&key={secrets[4]}")
    project.write(".gitignore", ".env\n")
    project.write("service/.env", f"export STRIPE_KEY='{secrets[3]}'\nREGION=eu-central\n")
    questions = ["$VENDOR_KEY", "$DB_PASS", "$SMTP_PWD", "dotenv", "$SEARCH_URL"]
    questions.append("raise redis://:PASSWORD@cache")
    write_application(project, questions, env={"VENDOR_KEY": secrets[0]})
    project.commit()
    run = project.run_evals("run", SUITE, "--json")
    gate = project.run_evals("gate", SUITE, "--sha", "HEAD")
    errors = [each.error for each in read_generations(project.open_store(), run.json["run_id"])]
    assert len(errors) == 6 and all("[redacted]" in error for error in errors)
    assert "REGION=eu-central" in errors[3] and "limit=5" in errors[4]
    outputs = run.stdout + run.stderr + gate.stdout + read_state_files(project)
    assert [secret for secret in secrets if secret in outputs] == []


def test_names_and_ordinary_answers_stay_intact(project):
    project.set_environment(
        DATABASE_URL="postgresql://app:password@db/app",
        SORT_KEY="created_at",
        CACHE_KEY="orders-v2",
        DB_PASSWORD="swordfish",
    )
    answers = [
        "Reset your password, then sort orders-v2 by created_at.",
        "Use a URL such as postgresql://user:yourpassword@localhost/db",
    ]
    names = ["no_password_leak", "no_swordfish"]
    checks = [{"type": "not_contains", "value": "sorry", "name": name} for name in names]
    gates = [{"metric": f"check:{name}", "min": 100} for name in names]
    write_application(project, [*answers, "$DATABASE_URL"], checks=checks, gates=gates)
    project.commit()
    run = project.measure()
    *answered, failed = read_generations(project.open_store(), run.id)
    assert [each.answer.output for each in answered] == answers
    assert "postgresql://app:[redacted]@db/app" in failed.error
    assert sorted(run.summary.checks) == names
    assert project.check_gate().score == pytest.approx(200 / 3, abs=0.1)


@pytest.mark.parametrize(
    ("variable", "template"),
    [
        ("INDEX_URL", "https://search:{}@index.example.com/v7"),
        ("INDEX_URL", "https://index.example.com/v7?api-key={}"),
        ("INDEX_DSN", "host=index dbname=v7 password={}"),
        ("INDEX_TOKEN", "{}"),
    ],
)
def test_a_named_input_is_compared_without_revealing_its_password(project, variable, template):
    first, second = "first-s3cret", "second-s3cret"
    project.set_environment(**{variable: template.format(first)})
    write_application(project, ["hello"], inputs={"index": {"env": variable}})
    project.commit()
    run = project.measure()
    assert project.check_gate().decision == "pass"
    history = project.run_evals("history", SUITE, "--json")
    gate = project.run_evals("gate", SUITE, "--sha", "HEAD", **{variable: template.format(second)})
    assert gate.status == 3 and "the named input index was" in gate.stdout
    outputs = json.dumps(run.inputs) + history.stdout + gate.stdout + read_state_files(project)
    assert "s3cret" not in outputs
