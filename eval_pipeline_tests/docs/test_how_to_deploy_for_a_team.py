import os

import pytest

from eval_pipeline.store.runs import find_runs
from eval_pipeline_tests.alerts.conftest import slack  # noqa: F401
from eval_pipeline_tests.alerts.fixtures import Shop
from eval_pipeline_tests.docs.page_runner import follow_page


@pytest.mark.integration
def test_deploy_for_a_team(project, slack, postgres_server, tmp_path):  # noqa: F811
    sha = Shop(project, tmp_path / "drift.json").commit()
    project.set_environment(
        PATH=f"{postgres_server.binaries}:{os.environ['PATH']}",
        EVALS_PAGERDUTY_URL=f"{slack.url}/pagerduty",
    )
    placeholders = {
        "support": "shop",
        "ADMIN_URL": postgres_server.get_url(),
        "DB_HOST": f"127.0.0.1:{postgres_server.port}",
        "INCOMING_WEBHOOK": f"{slack.url}/slack",
        "INTEGRATION_KEY": "0123456789abcdef" * 2,
    }

    follow_page(project, "docs/how-to/deploy-for-a-team.md", placeholders)

    (report,) = slack.list_texts("/slack")
    assert sha[:7] in report
    assert not slack.list_texts("/pagerduty")
    store = project.open_store()
    assert not store.is_sqlite
    assert {run.lane for run in find_runs(store, sha=sha)} == {"merge", "tripwire"}
