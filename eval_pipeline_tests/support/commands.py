import json

import pytest
import typer

from eval_pipeline.errors import EvalsError
from eval_pipeline_tests.support.project import SUITE


@pytest.fixture
def command(project, monkeypatch, capsys):
    """Calls a command's function on the project's suite, for its exit status and output."""
    monkeypatch.chdir(project.root)

    def call(function, *arguments, as_json=True, **options):
        status, message = 0, ""
        try:
            function(project.root / SUITE, *arguments, as_json=as_json, **options)
        except typer.Exit as end:
            status = end.exit_code
        except EvalsError as error:
            status, message = error.exit_status, str(error)
        printed = capsys.readouterr().out
        return status, json.loads(printed) if as_json and printed else printed or message

    return call
