"""A correction of the scoring moves scores, and must neither page nor hide a real drop.

Half the answers of the `quiz` and `exam` suites list every option, which the released code passed.
"""

import json

import pytest

from eval_pipeline_tests.support.provider import Say

pytestmark = pytest.mark.integration
QUIZ, EXAM, SHOP, CITIES = (f"suites/{n}/suite.yaml" for n in ("quiz", "exam", "shop", "cities"))
COMMANDS = {
    "run merge": f"run {QUIZ} --sha HEAD",
    "run weekly": f"run {QUIZ} --sha HEAD --lane weekly",
    "poll merge": "poll quiz --merges --no-providers",
    "poll tripwire": "poll quiz --start tripwire --no-providers",
}


def set_broken(project, name, broken):
    path = project.root / f"{name}_app.py"
    path.write_text(path.read_text().replace(f"BROKEN = {not broken}", f"BROKEN = {broken}"))
    project.commit()


def list_open_conditions(project, suite_path):
    incidents = project.run_evals("alerts", suite_path, "--json").json["open"]
    return {each["kind"] for incident in incidents for each in incident["conditions"]}


def get_corrected_score(command):
    """Five of the tripwire's eight cases list every option."""
    return 37.5 if "tripwire" in command else 50


def list_scores(project, suite_path):
    return [run["score"] for run in project.run_evals("history", suite_path, "--json").json["runs"]]


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_unchanged_application_is_not_paged(project, sqlite_store, command):
    assert project.run_evals(*command.split()).status == 0
    assert list_scores(project, QUIZ)[:2] == [get_corrected_score(command)] * 2
    assert list_open_conditions(project, QUIZ) == set()


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_drop_in_the_first_run_after_the_upgrade_is_paged(project, sqlite_store, command):
    # The default tripwire has only three passing cases, too few for a significant drop.
    project.write(
        "suites/quiz/tripwire.yaml", json.dumps({"default": [f"q{n}" for n in range(20)]})
    )
    set_broken(project, "quiz", True)
    assert project.run_evals(*command.split()).status == 0
    assert list_scores(project, QUIZ)[:2] == [0, 50]
    assert "drop" in list_open_conditions(project, QUIZ)


def test_every_recent_good_run_is_rescored(project, sqlite_store):
    """Both of the shop's good commits hold inline reasoning."""
    sqlite_store.execute(
        "UPDATE evals_generations SET answer = replace(answer, 'ANSWER-', '<think></think>ANSWER-')"
    )
    assert project.run_evals("run", SHOP, "--sha", "HEAD").status == 0
    rescored = sqlite_store.execute("SELECT sha FROM evals_runs WHERE answers_from IS NOT NULL")
    assert {run["sha"] for run in rescored} == set(
        project.run_git("rev-parse", "first", "good").split()
    )


def test_gate_asks_for_a_rejudge_that_calls_no_model(project, provider, sqlite_store):
    project.run_evals("migrate")
    refused = project.run_evals("gate", QUIZ, "--sha", "good", "--json").json
    assert refused["decision"] == "no_score"
    command = refused["reasons"][0].partition("Run: evals ")[2].split()
    assert "--rejudge" in command and project.run_evals(*command).status == 0
    accepted = project.run_evals("gate", QUIZ, "--sha", "good", "--json").json
    assert (accepted["decision"], accepted["score"]) == ("pass", 50)
    assert [request for request in provider.requests if request.is_model_call] == []


def test_open_incident_stays_open_until_the_fix(project, sqlite_store):
    [incident] = project.run_evals("alerts", EXAM, "--json").json["open"]
    run = project.run_evals("run", EXAM, "--sha", "HEAD", "--json").json
    assert run["score"] == 0 and not any(alert["new"] for alert in run["alerts"])
    [still_open] = project.run_evals("alerts", EXAM, "--json").json["open"]
    assert still_open["key"] == incident["key"]
    set_broken(project, "exam", False)
    assert project.run_evals("run", EXAM, "--sha", "HEAD", "--json").json["score"] == 50
    assert list_open_conditions(project, EXAM) == set()


def test_baseline_of_a_misread_csv_is_rescored(project, sqlite_store):
    project.run_evals("migrate")
    refused = project.run_evals("gate", CITIES, "--sha", "good")
    assert refused.status == 3 and "cases.csv changed" in refused.stdout
    assert project.run_evals("run", CITIES, "--sha", "HEAD").status == 0
    new, rescored, released = project.run_evals("history", CITIES, "--json").json["runs"]
    assert rescored["sha"] == released["sha"]
    assert new["instrument"] == rescored["instrument"] != released["instrument"]


@pytest.mark.parametrize("output", ["<think>Let me see.</think>ANSWER-BAD", ""])
def test_run_that_passed_a_misread_reply_is_rescored(project, provider, store, output):
    """An empty reply may have been blocked, so it is drawn again. The provider then fails it."""
    condition = "case_id = 'case-0' AND run_id IN (SELECT id FROM evals_runs WHERE suite = 'shop')"
    [row] = store.execute(
        "SELECT CAST(answer AS TEXT) AS answer FROM evals_generations "
        f"WHERE {condition} ORDER BY created_at LIMIT 1"
    )
    answer = json.dumps(json.loads(row["answer"]) | {"output": output})
    store.execute(f"UPDATE evals_generations SET answer = '{answer}' WHERE {condition}")
    provider.intercept = lambda r: (
        Say("ANSWER-BAD") if "order 0?" in r.prompt and not r.is_judge else None
    )
    project.run_evals("migrate")
    refused = project.run_evals("gate", SHOP, "--sha", "good", "--json").json
    assert refused["decision"] == "no_score" and "--rejudge" in refused["reasons"][0]
    project.write("suites/shop/system.md", "Answer questions about orders.")
    project.commit()
    assert project.run_evals("run", SHOP, "--sha", "HEAD").status == 0
    assert list_scores(project, SHOP)[:2] == [70, 70]
    assert "drop" not in list_open_conditions(project, SHOP)
