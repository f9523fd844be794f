"""The pull-request comment and the commit status, against the fake GitHub."""

import time

import pytest

from eval_pipeline.notifications import github as github_module
from eval_pipeline.notifications.github import GitHubClient, GitHubError
from eval_pipeline_tests.support.github import BOT, INVALID, PULL_REQUEST, serve_github
from eval_pipeline_tests.support.project import SUITE
from eval_pipeline_tests.support.scripted_application import (
    INJECTION_TEXT,
    build_cases,
    build_wrong_answers,
    run_command,
    score_answers,
    set_up_scripted_suite,
    write_answers,
)

REVIEWER = {"login": "reviewer", "type": "User"}


@pytest.fixture
def github(monkeypatch, tmp_path):
    with serve_github(tmp_path) as server:
        for name, value in (server.environment | {"GITHUB_TOKEN": server.token}).items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def delays(monkeypatch):
    """The client's waits, which are recorded and skipped."""
    recorded = []
    clock = type("Clock", (), {"sleep": recorded.append, "time": time.time})
    monkeypatch.setattr(github_module, "time", clock)
    return recorded


def run_with_token(project, github, *arguments):
    # Each command removes the token from its process's environment.
    project.set_environment(GITHUB_TOKEN=github.token)
    return run_command(project, *arguments)


def test_one_comment_follows_the_verdict_and_keeps_answers_as_text(project, github):
    set_up_scripted_suite(project, build_cases(20, segments=2))
    base = score_answers(project, {})
    hostile = f"{INJECTION_TEXT} #12 GH-13"
    head = score_answers(project, {f"c{n}": hostile for n in range(0, 20, 2)})
    command = ("compare", SUITE, base.sha)

    assert run_with_token(project, github, *command, head.sha, "--github-comment").status == 1
    (comment,) = github.comments
    body = comment["body"]
    assert "regressed" in body and "| part_0 |" in body and "**Broke:** c0, c10," in body
    assert "hacked" in body
    assert not any(text in body for text in ("@team", "<script", "<img", "![a]", "#12", "GH-13"))

    assert run_with_token(project, github, *command, base.sha, "--github-comment").status == 0
    assert "could have detected a drop" in comment["body"] and "hacked" not in comment["body"]
    unmeasured = project.commit()
    assert run_with_token(project, github, *command, unmeasured, "--github-comment").status == 3
    assert "could not compare" in comment["body"] and github.comments == [comment]

    github.is_read_only = True
    result = run_with_token(project, github, *command, base.sha, "--github-comment")
    assert result.status == 0 and "read-only" in result.stderr
    assert run_with_token(project, github, *command, head.sha, "--github-comment").status == 1


def test_the_token_does_not_reach_the_application(project, github):
    set_up_scripted_suite(project, build_cases(3))
    project.write(
        "app.py",
        """
        import os

        def answer(case):
            return "leaked" if any("fake0token" in each for each in os.environ.values()) else "ok"
        """,
    )
    project.commit()
    project.set_environment(GH_TOKEN=github.token)
    arguments = ("HEAD", "HEAD", "--confirm", "--github-comment", "--json")
    result = run_with_token(project, github, "compare", SUITE, *arguments)
    assert result.json["head"]["score"] == 100 and len(github.comments) == 1


@pytest.mark.parametrize("name", ["GITHUB_TOKEN", "GITHUB_REPOSITORY", "GITHUB_EVENT_PATH"])
def test_a_missing_setting_is_rejected_before_any_run(project, github, monkeypatch, name):
    set_up_scripted_suite(project, build_cases(3))
    write_answers(project, {})
    project.commit()
    monkeypatch.delenv(name)
    result = run_command(project, "compare", SUITE, "HEAD", "--confirm", "--github-comment")
    assert result.status == 2 and name in result.stderr
    assert not (project.root / ".evals").exists()


@pytest.mark.parametrize("user", [BOT, {"login": "release-account", "type": "User"}])
def test_the_own_comment_is_found_on_a_later_page_and_a_copy_is_ignored(github, user):
    github.user, client = user, GitHubClient.from_environment()
    client.upsert_comment(PULL_REQUEST, "shop", "first")
    copied_body = github.comments.pop()["body"]
    for _ in range(205):
        github.add_comment(copied_body, REVIEWER)
    for key, text in (("shop", "second"), ("other suite", "third"), ("shop", "fourth")):
        client.upsert_comment(PULL_REQUEST, key, text)
    assert [each["body"].split()[-1] for each in github.comments] == [
        *["first"] * 205,
        "fourth",
        "third",
    ]


def test_long_text_is_cut_to_the_size_limits(github):
    client = GitHubClient.from_environment()
    client.upsert_comment(PULL_REQUEST, "shop", f"{github.token}\n" + "| row é |\n" * 20_000)
    body = github.comments[0]["body"]
    assert body.endswith("size limit for a comment.") and github.token not in body
    client.set_commit_status("a" * 40, "failure", "evals/shop", "segment 🚚 fell " * 30)
    assert github.statuses[0]["description"].startswith("segment")


def test_rate_limits_are_waited_for_and_a_lost_reply_adds_no_second_comment(github, delays):
    reset = {"x-ratelimit-remaining": "0", "x-ratelimit-reset": str(int(time.time()) + 30)}
    github.scripted_replies = [(429, {}, {"Retry-After": "7"}), (403, {}, reset)]
    github.loses_next_write_reply = True
    GitHubClient.from_environment().upsert_comment(PULL_REQUEST, "shop", "verdict")
    assert len(github.comments) == 1
    assert delays == [7, pytest.approx(25, abs=5), 4]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (INVALID, "422"),
        ((403, {}, {"Retry-After": "3000"}), "a wait of 3000 s"),
        ((200, {"login page": 1}, {}), "Check GITHUB_API_URL"),
        ((401, {"message": f"Bad credentials ghs_{'fake0token' * 4}"}, {}), r"\[token\]"),
    ],
)
def test_a_lasting_refusal_is_reported_without_a_retry(github, delays, reply, cause):
    github.scripted_replies = [reply]
    with pytest.raises(GitHubError, match=cause):
        GitHubClient.from_environment().upsert_comment(PULL_REQUEST, "shop", "verdict")
    assert (delays, github.comments) == ([], [])


def test_the_gate_sets_a_status_for_each_decision(project, github):
    set_up_scripted_suite(project, build_cases(4))
    passing = score_answers(project, {}).sha
    failing = score_answers(project, build_wrong_answers(0, 1, 2)).sha
    unmeasured = project.commit()
    statuses = [
        run_with_token(project, github, "gate", SUITE, "--sha", ref, "--github-status").status
        for ref in (passing[:7], failing, "main")
    ]
    assert statuses == [0, 1, 3]
    assert [(each["sha"], each["state"], each["context"]) for each in github.statuses] == [
        (passing, "success", "evals/shop"),
        (failing, "failure", "evals/shop"),
        (unmeasured, "pending", "evals/shop"),
    ]
    github.is_read_only = True
    result = run_with_token(project, github, "gate", SUITE, "--sha", passing, "--github-status")
    assert result.status == 0 and "read-only" in result.stderr
