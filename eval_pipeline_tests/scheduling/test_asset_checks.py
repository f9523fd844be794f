"""What Dagster records of a run: checks, tags, the score series and heartbeats."""

from datetime import UTC, datetime, timedelta

import dagster as dg
import pytest

from eval_pipeline.orchestration.assets import EVALUATION_ASSETS
from eval_pipeline.orchestration.automation import check_liveness
from eval_pipeline.orchestration.instance import open_instance_for_command
from eval_pipeline.orchestration.resources import RESOURCE_KEY, define_evaluation_resource
from eval_pipeline.orchestration.run_requests import PARTITIONS_NAME
from eval_pipeline.store.runs import find_runs
from eval_pipeline_tests.alerts.fixtures import Shop, build_case_ids

pytestmark = pytest.mark.integration


@pytest.fixture
def shop(project, tmp_path):
    project.set_environment(EVALS_REPOSITORY=str(project.root))
    return Shop(project, tmp_path / "drift.json")


@pytest.fixture
def instance(project):
    with open_instance_for_command(project.root, project.open_store()) as instance:
        yield instance


def materialize(instance, partition, selection="score"):
    if partition:
        instance.add_dynamic_partitions(PARTITIONS_NAME, [partition])
    resources = {RESOURCE_KEY: define_evaluation_resource()}
    return dg.materialize(
        EVALUATION_ASSETS,
        instance=instance,
        tags={"dagster/partition": partition} if partition else {},
        selection=selection,
        resources=resources,
        raise_on_error=False,
    )


def list_failed_checks(result):
    evaluations = result.get_asset_check_evaluations()
    assert len(evaluations) == 4
    return {each.check_name: each.severity.value for each in evaluations if not each.passed}


def test_score_alone_measures_and_its_checks_agree_with_the_gate(project, shop, instance):
    good = shop.commit()
    assert list_failed_checks(materialize(instance, f"shop:merge:{good}")) == {}
    # It stays above the floor, so only the confirmed regression and the hazard block.
    bad = shop.commit(
        "Second Developer", broken=build_case_ids("returns", 7), password=["billing-00"]
    )
    result = materialize(instance, f"shop:merge:{bad}")
    assert project.check_gate(bad).decision == "block"
    assert list_failed_checks(result) == {"gate": "ERROR", "hazards": "ERROR"}
    tags = instance.get_run_by_id(result.run_id).tags
    metadata = result.asset_materializations_for_node("score")[0].metadata
    assert (tags["evals/gate"], tags["evals/commit"]) == ("block", metadata["commit"].value)
    assert next(iter(metadata)) == "gate"
    assert metadata["commit"].value == f"{bad[:7]} Change the shop (Second Developer)"
    assert metadata["cases_url"].value == f"/runs/{metadata['run_id'].value}"

    project.run_evals("override", "shop", "--sha", bad, "--reason", "Hotfix")
    run_count = len(find_runs(project.open_store()))
    checks_only = dg.AssetSelection.checks_for_assets("score")
    assert "gate" not in list_failed_checks(materialize(instance, f"shop:merge:{bad}", checks_only))
    assert len(find_runs(project.open_store())) == run_count


def test_checks_with_no_partition_apply_to_the_latest_score(project, shop, instance):
    checks_only = dg.AssetSelection.checks_for_assets("score")

    def get_error(selection):
        [failure] = materialize(instance, None, selection).get_step_failure_events()
        return failure.event_specific_data.error.cause.message

    sha = shop.commit(password=["billing-00"])
    assert "materialize `score` first" in get_error(checks_only)
    materialize(instance, "shop:release:main")
    shop.commit()
    result = materialize(instance, None, checks_only)
    assert list_failed_checks(result) == {"gate": "ERROR", "hazards": "ERROR"}
    assert instance.get_run_by_id(result.run_id).tags["evals/commit"].startswith(sha[:7])
    assert "SUITE:LANE:REF" in get_error("score")
    assert len(find_runs(project.open_store(), purpose="lane")) == 1


def test_a_smoke_run_of_a_blocked_commit_is_tagged_as_blocked(shop, instance):
    sha = shop.merge(password=["billing-00"]).sha
    result = materialize(instance, f"shop:smoke:{sha}")
    assert instance.get_run_by_id(result.run_id).tags["evals/gate"] == "block"


def test_an_incomplete_run_passes_no_check(project, shop, instance):
    project.update_suite(checks=[{"python": "rules:crash"}])
    project.write("app.py", "def answer(case):\n    return 'right'\n")
    project.write("rules.py", "def crash(output):\n    raise ValueError\n")
    result = materialize(instance, f"shop:merge:{shop.commit()}")
    assert not result.success
    assert list_failed_checks(result).keys() == {"gate", "invariants", "hazards", "completeness"}


def test_a_series_has_one_lane_of_the_watched_branch(project, shop, instance):
    first = shop.merge()
    project.run_git("checkout", "-qb", "feature")
    shop.merge(broken=build_case_ids("returns"))
    project.run_git("checkout", "-q", "main")
    shop.run(lane="tripwire")
    last = shop.commit(broken=["billing-00"])
    materialize(instance, f"shop:merge:{last}", dg.AssetSelection.all())
    key = dg.AssetKey(["scores", "shop", "merge"])
    records = instance.fetch_materializations(key, limit=10, ascending=True).records
    points = [record.asset_materialization.metadata for record in records]
    assert [(each["sha"].value, round(each["Score"].value)) for each in points] == [
        (first.sha, 100),
        (last, 97),
    ]
    assert min(points[0]) == "Score"
    assert records[0].timestamp == pytest.approx(first.measured_at.timestamp(), abs=0.001)


def test_freshness_counts_from_the_run_and_the_dialog_offers_the_branch(project, shop, instance):
    shop.run(shop.commit(), lane="tripwire")
    project.advance_time(hours=20)
    check_liveness(dg.build_sensor_context(instance=instance))
    event = instance.get_latest_materialization_event(
        dg.AssetKey(["heartbeat", "shop", "tripwire"])
    )
    age = datetime.now(UTC) - datetime.fromtimestamp(event.timestamp, UTC)
    assert timedelta(hours=20) < age < timedelta(hours=21)
    assert "shop:release:main" in instance.get_dynamic_partitions(PARTITIONS_NAME)
