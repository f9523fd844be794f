import pytest

from eval_pipeline.orchestration.instance import open_instance_for_command, prune_dagster_runs
from eval_pipeline.store import tables
from eval_pipeline.store.alerts import close_alert, open_alert
from eval_pipeline.store.draws import read_documents, read_generations, read_verdicts
from eval_pipeline.store.runs import find_runs
from eval_pipeline_tests.scheduling.fixtures import get_utc_now, run_in_process, write_application
from eval_pipeline_tests.support.project import SUITE

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("on_postgres", [False, True])
def test_pruning_keeps_scores_and_what_an_incident_needs(
    project, provider, postgres_url, on_postgres
):
    project.set_environment(EVALS_DATABASE_URL=postgres_url if on_postgres else "")
    project.write_suite(5)
    project.commit()
    store, old = project.open_store(), project.measure()
    project.measure(lane="smoke")
    with store.engine.begin() as connection:
        connection.execute(tables.documents.insert(), {"digest": "unused", "content": {}})
    project.advance_time(days=100)
    assert run_in_process(project, "prune", "--json", "--dry-run").json["removed"]["answers"] == 0
    recent = [project.measure() for _ in range(10)]
    project.advance_time(hours=1)

    def read_snapshot():
        runs = find_runs(store)
        return runs, [read_verdicts(store, run.id) for run in runs], project.check_gate()

    def prune(*options):
        return run_in_process(project, "prune", "--json", *options).json["removed"]

    before = read_snapshot()
    open_alert(store, "shop", "drop", "The score fell", [], get_utc_now())
    zero_counts = {"answers": 0, "judge_replies": 0, "batch_replies": 0, "dagster_runs": 0}
    assert prune() == zero_counts | {"cache_entries": 10, "documents": 1}
    close_alert(store, "shop", "drop", "It is back", get_utc_now())
    assert prune("--dry-run")["answers"] == prune()["judge_replies"] == 5
    assert read_snapshot() == before
    assert [len(read_generations(store, run.id)) for run in (old, recent[0])] == [0, 5]
    assert len(read_documents(store, [v.case_digest for v in read_verdicts(store, old.id)])) == 5
    assert run_in_process(project, "report", old.id).status == 0
    assert project.measure(rejudge=old.id).score == old.score == 80


def test_old_dagster_runs_are_deleted(project):
    write_application(project, cases=2)
    project.commit()
    started, store = get_utc_now(), project.open_store()
    run_in_process(project, "run", SUITE)
    with open_instance_for_command(project.root, store) as instance:
        [run] = instance.get_runs()
    assert prune_dagster_runs(project.root, store, started, dry_run=False) == 0
    assert list(project.root.rglob(f"{run.run_id}.db"))
    assert prune_dagster_runs(project.root, store, get_utc_now(), dry_run=False) == 1
    with open_instance_for_command(project.root, store) as instance:
        assert instance.get_runs() == []
    assert not list(project.root.rglob(f"{run.run_id}*"))
    assert project.check_gate().decision == "pass"
