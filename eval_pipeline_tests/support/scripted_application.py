"""An application whose answers are scripted per commit, and an in-process command runner."""

import json
from contextlib import chdir

from typer.testing import CliRunner

from eval_pipeline.cli.app import app
from eval_pipeline.errors import EvalsError
from eval_pipeline_tests.support.project import CommandResult

APPLICATION = """
    import json
    from pathlib import Path

    SCRIPT = json.loads(Path(__file__).with_name("script.json").read_text())

    def answer(case):
        scripted_answer = SCRIPT.get(case["id"], "ok")
        if scripted_answer == "crash":
            raise KeyError("no such order")
        return scripted_answer
"""
INJECTION_TEXT = (
    "=1+1 <script>window.hacked=1</script><img src=x onerror=window.hacked=1> <!channel> "
    "![a](http://127.0.0.1:9/a.png) | @team [bold red] ]]> \"'"
)
CONTROL_SEQUENCES = "\x1b[2J\x00\uffff\n::error::forged"
# Chromium arguments that prevent all network access.
OFFLINE_BROWSER_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-pings",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


def build_cases(count, segments=1):
    return [
        {"id": f"c{n}", "input": f"Question {n}", "segment": f"part_{n % segments}"}
        for n in range(count)
    ]


def set_up_scripted_suite(project, rows, **sections):
    """Write the application and a suite of `rows`. An answer passes if it contains "ok"."""
    defaults = {"judge": None, "checks": [{"contains": "ok"}]}
    project.write_suite(rows, generation={"python": "app:answer"}, **defaults | sections)
    project.write("app.py", APPLICATION)
    project.write(".gitignore", "__pycache__\n")


def write_answers(project, answers):
    (project.root / "script.json").write_text(json.dumps(answers))


def score_answers(project, answers, **request):
    """Commit the scripted `answers`, and return the run of that commit."""
    write_answers(project, answers)
    return project.measure(project.commit(), **request)


def build_wrong_answers(*numbers):
    return {f"c{n}": "no idea" for n in numbers}


def run_command(project, *arguments):
    with chdir(project.root):
        result = CliRunner().invoke(app, [str(item) for item in arguments])
    if isinstance(result.exception, EvalsError):
        return CommandResult(result.exception.exit_status, result.stdout, str(result.exception))
    if result.exception and not isinstance(result.exception, SystemExit):
        raise result.exception
    return CommandResult(result.exit_code, result.stdout, result.stderr)


def render_terminal_report(project, run):
    """Return the terminal report of `run`, as printed and with whitespace collapsed."""
    report_result = run_command(
        project, "report", run.id, "--markdown", project.root.parent / "summary.md"
    )
    return report_result.stdout, " ".join(report_result.stdout.split())
