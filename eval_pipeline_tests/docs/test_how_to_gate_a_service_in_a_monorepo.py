import re
import venv

import pytest

from eval_pipeline_tests.docs.page_runner import PageSession, follow_page

pytestmark = pytest.mark.integration


def test_the_service_is_gated_and_then_polled(project):
    project.write(".gitignore", ".venv/\n")
    project.commit()
    venv.create(project.root / "services/support/.venv", symlinks=True)
    follow_page(project, "docs/how-to/gate-a-service-in-a-monorepo.md")
    assert project.run_evals("gate", "support", "--sha", "HEAD", "--json").json["score"] == 100

    project.write("services/support/eval_target.py", "def answer(case): return 'No idea.'")
    sha = project.commit()
    assert project.run_evals("gate", "support", "--sha", sha).status == 3
    result = project.run_evals("poll", "--merges", "--no-providers")
    assert project.run_evals("gate", "support", "--sha", sha).status == 1, result


@pytest.fixture
def service_session(project):
    project.write("services/router/package.json", "{}")
    project.commit()
    session = PageSession(project, {})
    session.run_line("cd services/router")
    session.run_line("evals init --command 'node route.mjs'")
    return session


def test_a_printed_command_runs_in_the_service_directory(service_session):
    output = service_session.run_line("evals add-case router --input Hello --expected Hi")
    (command,) = re.findall(r"evals freeze \S+", output)
    assert "Froze router" in service_session.run_line(command)


def test_traffic_files_are_found_in_the_service_directory(service_session):
    service_session.write_file(
        "add to suites/router/suite.yaml",
        "traffic: {files: requests.csv, checks: [{type: contains, value: Routed}]}",
    )
    service_session.write_file(
        "requests.csv", "timestamp,input,output\n2027-01-05T09:00:00Z,Help,Routed\n"
    )
    assert "score 100.0" in service_session.run_line("evals traffic router")
