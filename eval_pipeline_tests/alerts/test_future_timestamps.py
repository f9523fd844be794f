"""Records that were written while a machine's clock was 30 days ahead."""

from datetime import timedelta

import pytest

from eval_pipeline.engine.lease import has_active_lease
from eval_pipeline.scheduling.liveness import SourceHealth, record_daemon_heartbeat
from eval_pipeline.scheduling.queue import list_due_tasks
from eval_pipeline.store import tables
from eval_pipeline.store.alerts import open_alert
from eval_pipeline.store.outbox import claim_delivery, list_undelivered_messages
from eval_pipeline.store.queue import Task, enqueue_tasks
from eval_pipeline_tests.alerts.fixtures import build_case_ids, list_alert_kinds
from eval_pipeline_tests.scheduling.fixtures import NO_VENDORS, get_utc_now, run_in_process

pytestmark = pytest.mark.integration
CLOCK_OFFSET = timedelta(days=30)


def measure_in_future(shop, lane):
    run, timestamp = shop.project.measure(lane=lane), get_utc_now() + CLOCK_OFFSET
    columns = dict.fromkeys(("started_at", "measured_at", "finished_at"), timestamp)
    runs, scores = tables.runs, tables.scores
    with shop.project.open_store().engine.begin() as connection:
        connection.execute(runs.update().where(runs.c.id == run.id).values(columns))
        update = scores.update().where(scores.c.run_id == run.id)
        connection.execute(update.values(created_at=timestamp))
    return shop.finalize(run)


def get_watchdog_lanes(project):
    lanes = run_in_process(project, "watchdog", "--json").json["lanes"]
    return {lane["lane"]: lane for lane in lanes}


def test_a_later_drop_pages_and_recovers(shop, slack):
    shop.commit()
    for _ in range(3):
        shop.run(lane="tripwire")
    measure_in_future(shop, "tripwire")
    shop.set_drift(broken=build_case_ids("returns"))
    dropped = shop.run(lane="tripwire")
    assert "segment" in list_alert_kinds(dropped, new=True)
    assert (len(shop.list_open_alerts()), len(slack.list_texts())) == (1, 1)
    history = run_in_process(shop.project, "history", "shop", "--limit", 1, "--json")
    assert history.json["runs"][0]["run_id"] == dropped.id
    shop.set_drift()
    shop.run(lane="tripwire")
    assert shop.list_open_alerts() == []


def test_an_incident_with_a_future_start_recovers(shop):
    shop.commit()
    shop.set_drift(password=build_case_ids("returns"))
    measure_in_future(shop, "tripwire")
    assert len(shop.list_open_alerts()) == 1
    shop.set_drift()
    shop.run(lane="tripwire")
    assert shop.list_open_alerts() == []


def test_the_watchdog_counts_no_future_run_or_heartbeat(shop):
    shop.commit()
    record_daemon_heartbeat(shop.project.open_store(), "shop", get_utc_now())
    shop.project.advance_time(days=-30)
    measure_in_future(shop, "tripwire")
    lanes = get_watchdog_lanes(shop.project)
    for name in ("tripwire", "daemon"):
        assert lanes[name]["silent"]
        assert "in the future" in lanes[name]["detail"]
    shop.run(lane="tripwire")
    assert not get_watchdog_lanes(shop.project)["tripwire"]["silent"]


def test_a_future_run_covers_no_provider_event(shop):
    shop.project.update_suite(watch=NO_VENDORS)
    shop.commit()
    measure_in_future(shop, "tripwire")
    run_in_process(shop.project, "event", "The alias moved")
    tasks = run_in_process(shop.project, "poll", "--no-run", "--json").json["tasks"]
    assert [task["lane"] for task in tasks] == ["tripwire"]


def test_the_gate_refuses_a_future_score_even_once_its_date_is_reached(shop):
    misdated_sha = shop.commit()
    measure_in_future(shop, "merge")
    decision = shop.project.check_gate(misdated_sha)
    assert decision.decision == "no_score"
    assert "in the future" in decision.reasons[0]
    assert shop.project.check_gate(shop.merge().sha).decision == "pass"
    shop.project.advance_time(days=31)
    assert shop.project.check_gate(misdated_sha).decision == "no_score"
    shop.run(misdated_sha, lane="release")
    assert shop.project.check_gate(misdated_sha).decision == "pass"


def test_a_future_override_is_ignored_and_a_future_hazard_blocks(shop):
    shop.merge(password=build_case_ids("returns", 1))
    run_in_process(shop.project, "override", "shop", "--sha", "HEAD", "--reason", "Hotfix")
    assert shop.project.check_gate().decision == "pass"
    shop.project.advance_time(days=-30)
    assert shop.project.check_gate().decision == "block"


@pytest.mark.parametrize("state", ["queued", "waiting", "parked"])
def test_a_future_due_time_blocks_no_task(project, state):
    task = Task("shop", "merge", "a" * 40, get_utc_now() + CLOCK_OFFSET, state=state)
    enqueue_tasks(store := project.open_store(), [task])
    assert list_due_tasks(store, ["shop"], ["merge"], get_utc_now()) == [task]


def test_a_future_heartbeat_holds_no_lease():
    def is_leased(offset):
        lease = {"owner": "another-host 1 abc", "heartbeat_at": get_utc_now() + offset}
        return has_active_lease(
            Task("shop", "merge", "a" * 40, get_utc_now(), **lease), get_utc_now()
        )

    assert is_leased(timedelta(seconds=30))
    assert not is_leased(CLOCK_OFFSET)


def test_a_future_hold_delays_no_page(shop, slack):
    store = shop.project.open_store()
    open_alert(store, "shop", "key", "a held page", [], get_utc_now())
    (message,) = list_undelivered_messages(store)
    assert claim_delivery(store, message.id, "slack", 0, get_utc_now() + CLOCK_OFFSET)
    shop.merge()
    assert ["a held page" in text for text in slack.list_texts()] == [True]


def test_a_future_first_failure_restarts_the_grace_period(shop):
    store, health = (
        shop.project.open_store(),
        SourceHealth("shop", "the request log", timedelta(hours=1)),
    )
    health.record(store, "connection refused", get_utc_now())
    shop.project.advance_time(days=-30)
    health.record(store, "connection refused", get_utc_now())
    assert shop.list_open_alerts() == []
    shop.project.advance_time(hours=2)
    health.record(store, "connection refused", get_utc_now())
    assert len(shop.list_open_alerts()) == 1
