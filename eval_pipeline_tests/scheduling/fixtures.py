"""Fake feeds, Slack, git remote and request log for a monitored repository, on loopback."""

import json
from datetime import UTC, datetime, timedelta
from html import escape

import sqlalchemy as sa
from typer.testing import CliRunner

from eval_pipeline.cli.app import app
from eval_pipeline.errors import EvalsError
from eval_pipeline.store.database import POSTGRES_DRIVER
from eval_pipeline.store.outbox import list_undelivered_messages
from eval_pipeline.store.runs import find_runs
from eval_pipeline_tests.support.project import CommandResult
from eval_pipeline_tests.support.provider.script import Respond

NO_VENDORS = {"default_feeds": False, "model_lists": False}
# Its answers are right unless the commit sets BROKEN, which fails the returns segment.
APPLICATION = """
    BROKEN = {broken}

    def answer(case):
        number = int(case["input"].split()[-1])
        return "wrong" if BROKEN and number % 2 == 0 else "right"
"""


def get_utc_now():
    return datetime.now(UTC)


def write_application(project, cases=20, **sections):
    """A suite that needs no provider."""
    rows = [
        {"id": f"case-{n}", "input": f"order {n}", "segment": ("returns", "shipping")[n % 2]}
        for n in range(cases)
    ]
    project.write("shop.py", APPLICATION.format(broken=False))
    project.write(".gitignore", "__pycache__\n")
    defaults = {
        "generation": {"python": "shop:answer"},
        "judge": None,
        "checks": [{"type": "equals", "value": "right"}],
        "watch": NO_VENDORS,
    }
    project.write_suite(rows, **defaults | sections)


def run_in_process(project, *arguments):
    """The command in this process, which avoids the start-up time."""
    project._monkeypatch.chdir(project.root)
    project.set_environment(EVALS_REPOSITORY=str(project.root))
    result = CliRunner().invoke(app, list(map(str, arguments)))
    if isinstance(result.exception, EvalsError):
        return CommandResult(result.exception.exit_status, result.stdout, str(result.exception))
    if result.exception and not isinstance(result.exception, SystemExit):
        raise result.exception
    return CommandResult(result.exit_code, result.stdout, result.stderr)


def build_atom_feed(*entries):
    """Each entry is an id, a title and its text."""
    items = "".join(
        f"<entry><id>{id}</id><title>{escape(title)}</title>"
        f'<link href="https://status.example.com/{id}"/>'
        f'<content type="html">{escape(f"<p>{text}</p>")}</content></entry>'
        for id, title, text in entries
    )
    return f'<feed xmlns="http://www.w3.org/2005/Atom"><title>Status</title>{items}</feed>'


class FakeWeb:
    """Serves Slack's webhooks and `pages`, which tests may change, from the fake provider."""

    def __init__(self, provider, project):
        self.provider, self.url, self.pages, self.slack_is_down = provider, provider.url, {}, False
        self.model_call = lambda request: None
        provider.intercept = self._handle_request
        project.set_environment(
            SLACK_WEBHOOK_URL=f"{self.url}/slack/reports",
            SLACK_PAGES_WEBHOOK_URL=f"{self.url}/slack/pages",
        )

    def _handle_request(self, request):
        if request.path.startswith("/slack") and self.slack_is_down:
            return Respond(503, "down")
        if (page := self.pages.get(request.path)) is not None:
            return page if isinstance(page, Respond) else Respond(200, page)
        return self.model_call(request) if request.is_model_call else None

    def list_posts(self, channel):
        posts = [post for post in self.provider.posts if post["path"] == f"/slack/{channel}"]
        return [json.loads(post["body"])["text"] for post in posts]

    def list_requests(self, path):
        return [request for request in self.provider.requests if request.path == path]


class RequestLog:
    def __init__(self, url, time_type="TIMESTAMP", format_time=lambda timestamp: timestamp):
        url = url.replace("postgresql://", f"{POSTGRES_DRIVER}://")
        self.engine, self._format_time = sa.create_engine(url, poolclass=sa.NullPool), format_time
        with self.engine.begin() as connection:
            columns = f"response_model TEXT, created_at {time_type}"
            connection.exec_driver_sql(f"CREATE TABLE llm_requests ({columns})")

    def add(self, model, calls, days=0):
        """Insert `calls` rows for today and for each of the previous `days`."""
        timestamps = (get_utc_now() - timedelta(days=day, minutes=1) for day in range(days + 1))
        rows = [{"m": model, "t": self._format_time(at)} for at in timestamps for _ in range(calls)]
        with self.engine.begin() as connection:
            connection.execute(sa.text("INSERT INTO llm_requests VALUES (:m, :t)"), rows)


def publish(project):
    """Gives the project a remote, and returns a function that clones it."""
    remote = project.root.with_name("remote.git")
    project.run_git("clone", "-q", "--bare", ".", str(remote))
    project.run_git("remote", "add", "origin", str(remote))

    def clone(name):
        project.run_git("clone", "-q", str(remote), str(remote.with_name(name)))
        return remote.with_name(name)

    return clone


def list_scored_shas(store, lane, **columns):
    """Oldest first."""
    runs = find_runs(store, lane=lane, purpose="lane", status="complete", **columns)
    return runs[::-1]


def list_queued_titles(store, kind="alert"):
    return [
        message.content.title
        for message in list_undelivered_messages(store)
        if message.kind == kind
    ]
