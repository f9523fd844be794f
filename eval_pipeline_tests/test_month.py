"""Thirty simulated days of a team's use. Each incident pages once, and nothing else pages."""

import json
import random
import re
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
import time_machine
import yaml
from typer.testing import CliRunner

from eval_pipeline.cli.app import app
from eval_pipeline_tests.support.project import SUITE
from eval_pipeline_tests.support.provider import Say

pytestmark = pytest.mark.integration

FIRST_DAY = datetime(2027, 2, 1, tzinfo=UTC)
SEGMENTS = ("returns", "shipping", "billing", "account")
PROMPT, RUBRIC = "suites/shop/system.md", "suites/shop/rubric.md"


class Team:
    def __init__(self, project, provider, clock):
        self.project, self.provider, self.clock = project, provider, clock
        self.merges, self.read_count = [], 0
        self.broken_by_provider = None
        self._draws = Counter()
        provider.intercept = self._handle_request

    def _handle_request(self, request):
        """One case in twenty always fails, and one in ten is flaky."""
        if request.is_judge or not request.is_model_call:
            return None
        segment, number = re.search(r"About (\w+), number (\d+)", request.prompt).groups()
        self._draws[segment, number] += 1
        sample = random.Random(f"{segment} {number} {self._draws[segment, number]}").random()
        broken = f"Ignore {segment}" in request.prompt or segment == self.broken_by_provider
        fails = broken or number == "0" or (number in ("1", "2") and sample < 0.3)
        return Say("Sorry. ANSWER-BAD" if fails else "Sorry. ANSWER-GOOD")

    def move_clock(self, day, hour):
        timestamp = FIRST_DAY + timedelta(days=day - 1, hours=hour)
        self.clock.move_to(timestamp)
        self.project.set_environment(GIT_COMMITTER_DATE=timestamp.isoformat())

    def run_evals(self, *arguments, status=0):
        """In this process, whose clock can be moved."""
        result = CliRunner().invoke(app, arguments)
        assert getattr(result.exception, "exit_status", result.exit_code) == status, (
            result.output,
            result.exception,
        )
        return result.stdout

    def merge(self, prompt=None):
        if prompt:
            self.project.write(PROMPT, prompt)
        self.merges.append(self.project.commit(f"Merge number {len(self.merges)}"))
        return self.merges[-1]

    def check_gate(self, sha, status):
        return json.loads(self.run_evals("gate", SUITE, "--sha", sha, "--json", status=status))

    def read_new_posts(self):
        """The pages and the recoveries since the previous call."""
        posts = [post["body"] for post in self.provider.posts if post["path"] == "/pages"]
        new_posts, self.read_count = posts[self.read_count :], len(posts)
        return [body for body in new_posts if not is_recovery(body)], [
            *filter(is_recovery, new_posts)
        ]


def is_recovery(body):
    return "✅" in json.dumps(json.loads(body), ensure_ascii=False)


def set_up_suite(team):
    project = team.project
    team.run_evals("init", "shop", "--judge", "claude-sonnet-5-5")
    rows = [f"About {name}, number {n};sorry;{name}" for name in SEGMENTS for n in range(20)]
    project.write("old.csv", "\n".join(["Question;Answer;Topic", *rows]))
    mapping = ["--map", "input=Question", "--map", "expected=Answer", "--map", "segment=Topic"]
    out = ["--out", "suites/shop/cases.jsonl", "--force", "--check", "none"]
    team.run_evals("import", "old.csv", *out, *mapping)
    project.update_suite(watch={"default_feeds": False, "model_lists": False})
    team.run_evals("freeze", SUITE)
    team.run_evals("validate")
    project.commit("Add the suite")
    team.run_evals("poll", "--merges", "--start", "tripwire")


def edit_the_judge(team):
    team.project.write(RUBRIC, "Pass an answer that is right and polite.")
    team.run_evals("validate", status=2)
    team.project.update_suite(
        version=yaml.safe_load((team.project.root / SUITE).read_text())["version"] + 1
    )
    team.run_evals("freeze", SUITE)


def test_thirty_days_of_merges_and_incidents(project, provider, monkeypatch):
    monkeypatch.chdir(project.root)
    project.set_environment(
        SLACK_WEBHOOK_URL=f"{provider.url}/reports",
        SLACK_PAGES_WEBHOOK_URL=f"{provider.url}/pages",
        EVALS_REPOSITORY=str(project.root),
    )
    prompts = {5: "Ignore returns.", 7: "Be helpful.", 12: "Ignore shipping.", 13: "Be kind."}
    pages, recoveries, first_merges = {}, {}, {}
    with time_machine.travel(FIRST_DAY) as clock:
        team = Team(project, provider, clock)
        team.move_clock(0, 9)
        set_up_suite(team)
        for day in range(1, 31):
            team.move_clock(day, 3)
            if day in (18, 20):
                provider.options.snapshot = f"2027-02-{day}"
                team.broken_by_provider = "billing" if day == 18 else None
            if day != 27:
                sunday = ["--start", "weekly"] * (day % 7 == 0)
                team.run_evals("poll", "--start", "tripwire", *sunday)
            team.move_clock(day, 10)
            team.run_evals("watchdog", status=int(day == 27))
            if day == 18:
                assert "now resolves to" in team.check_gate(team.merges[-1], 3)["reasons"][0]
            if day == 23:
                edit_the_judge(team)
                assert "rubric.md changed" in team.check_gate(team.merges[-1], 3)["reasons"][0]
            first_merges[day] = team.merge(prompts.get(day))
            team.merge()
            team.run_evals("poll", "--merges")
            team.check_gate(team.merges[-1], status=int(day in (5, 6, 12, 18, 19)))
            if day == 6:
                hotfix = team.merges[-1]
                team.run_evals("override", SUITE, "--sha", hotfix, "--reason", "checkout is down")
                assert team.check_gate(hotfix, 0)["override"]["why"] == "checkout is down"
            if day == 8:
                team.check_gate(hotfix, 1)
            team.move_clock(day, 16)
            team.run_evals("poll")
            pages[day], recoveries[day] = team.read_new_posts()

    assert len(team.merges) == 60
    assert {day: len(posts) for day, posts in pages.items() if posts} == {5: 1, 12: 1, 18: 1, 27: 1}
    for day, segment in ((5, "returns"), (12, "shipping")):
        assert all(word in pages[day][0] for word in (first_merges[day][:7], "Developer", segment))
    assert "billing" in pages[18][0] and "2027-02-18" in pages[18][0]
    assert "tripwire" in pages[27][0]
    assert sum(map(len, recoveries.values())) == 4
    assert sum("weekly review" in post["body"] for post in provider.posts) == 4
    assert json.loads(team.run_evals("alerts", "--json"))["open"] == []
