"""Alerts close when no later run could close them."""

import pytest

from eval_pipeline.store.alerts import open_alert
from eval_pipeline_tests.alerts.fixtures import build_case_ids
from eval_pipeline_tests.scheduling.fixtures import NO_VENDORS, get_utc_now, run_in_process

pytestmark = pytest.mark.integration
RETURNS, LEAKING = build_case_ids("returns", 10), build_case_ids("billing", 1)


def test_accepting_closes_an_incident_that_has_only_duplicate_conditions_left(shop, slack):
    shop.merge()
    shop.merge(broken=RETURNS, password=LEAKING)
    shop.run(lane="weekly")
    shop.merge(broken=RETURNS)
    assert len(shop.list_open_alerts()) == 1
    result = run_in_process(shop.project, "accept", "shop", "--reason", "Cheaper model")
    assert "stays open" not in result.stdout
    assert shop.list_open_alerts() == []
    assert "Cheaper model" in slack.list_texts()[-1]


def test_an_alert_row_with_no_incident_is_closed_by_the_next_run(shop, slack):
    open_alert(
        shop.project.open_store(),
        "shop",
        "incident:run-0123456789:drop",
        "dropped",
        [],
        get_utc_now(),
    )
    shop.merge()
    assert shop.list_open_alerts() == []
    assert "has ended or was accepted" in slack.list_texts()[-1]


@pytest.mark.parametrize(
    ("change", "arguments"),
    [
        ("move_directory", ["poll"]),
        ("set_name", ["watchdog"]),
        ("move_directory", ["run", "orders", "--sha", "HEAD"]),
        ("delete", ["accept", "shop", "--reason", "Retired"]),
    ],
)
def test_a_removed_suite_has_its_incident_closed(shop, slack, change, arguments):
    project = shop.project
    project.update_suite(watch=NO_VENDORS)
    shop.merge(password=LEAKING)
    assert len(shop.list_open_alerts()) == 1
    if change == "move_directory":
        project.run_git("mv", "suites/shop", "suites/orders")
    elif change == "set_name":
        project.update_suite(name="orders")
    else:
        project.run_git("rm", "-rq", "suites/shop")
    project.commit()
    run_in_process(project, *arguments)
    assert shop.list_open_alerts() == []
    assert sum("shop was deleted or renamed" in text for text in slack.list_texts()) == 1


def test_a_suite_that_may_still_exist_keeps_its_alerts(shop):
    project = shop.project
    project.update_suite(watch=NO_VENDORS)
    shop.merge(password=LEAKING)
    open_alert(project.open_store(), "not_in_this_clone", "key", "dropped", [], get_utc_now())
    project.run_git("checkout", "-qb", "proposal")
    project.run_git("mv", "suites/shop", "suites/orders")
    project.commit()
    run_in_process(project, "poll")
    open_suites = [
        alert["suite"] for alert in run_in_process(project, "alerts", "--json").json["open"]
    ]
    assert sorted(open_suites) == ["not_in_this_clone", "shop"]
