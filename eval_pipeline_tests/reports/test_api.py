import subprocess
import sys
from xml.etree import ElementTree

import pytest

import eval_pipeline
from eval_pipeline.errors import CouldNotMeasure, InvalidInputError
from eval_pipeline.orchestration.instance import open_instance_for_command
from eval_pipeline_tests.support.project import SUITE
from eval_pipeline_tests.support.scripted_application import (
    build_cases,
    build_wrong_answers,
    run_command,
    score_answers,
    set_up_scripted_suite,
    write_answers,
)


def test_importing_the_package_loads_no_module_and_opens_no_socket():
    code = """
import sys
sockets = []
sys.addaudithook(lambda event, _: event.startswith("socket.") and sockets.append(event))
import eval_pipeline
assert [name for name in sys.modules if name.startswith("eval_pipeline.")] == []
assert all(callable(getattr(eval_pipeline, name)) for name in eval_pipeline.__all__)
assert not {"dagster", "pandas", "openai", "anthropic"} & set(sys.modules)
assert not sockets, sockets
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_history_and_results_are_data_frames(project):
    set_up_scripted_suite(project, build_cases(4, segments=2))
    suite = project.root / SUITE
    base, head = score_answers(project, {}), score_answers(project, build_wrong_answers(1))

    assert eval_pipeline.history(suite).score.tolist() == [75, 100]
    rates = eval_pipeline.results(suite).groupby("segment").passed.mean()
    assert rates.to_dict() == {"part_0": 1, "part_1": 0.5}
    assert eval_pipeline.results(suite, base.sha).passed.all()
    assert eval_pipeline.compare(suite, base.id, head.sha).overall.broke == ("c1",)
    assert eval_pipeline.compare(suite, base.id, head.id).overall.interval.low < -25
    assert eval_pipeline.check_gate(suite, "HEAD").decision == "block"


@pytest.mark.integration
def test_the_assertion_fails_on_a_gate_a_hazard_and_an_outage(project):
    hazard = {"not_contains": "secret", "name": "leak", "hazard": True}
    set_up_scripted_suite(project, build_cases(4), checks=[{"contains": "ok"}, hazard])
    suite = project.root / SUITE
    write_answers(project, {})
    project.commit()
    assert eval_pipeline.assert_gates(suite).score == 100

    for answers, failure, message in (
        (build_wrong_answers(0), AssertionError, "score: 75 .* FAILS"),
        ({"c0": "ok secret"}, AssertionError, "leak found in c0"),
        ({"c0": {"try_later": 86400}}, CouldNotMeasure, "incomplete"),
    ):
        write_answers(project, answers)
        with pytest.raises(failure, match=message):
            eval_pipeline.assert_gates(suite)
    project.update_suite(checks=[{"contains": "ok"}], thresholds=None)
    with pytest.raises(InvalidInputError, match="no blocking rule"):
        eval_pipeline.assert_gates(suite)


@pytest.mark.integration
def test_the_plugin_lets_a_strict_project_mark_and_select_evals(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import pytest\n@pytest.mark.eval\ndef test_paid(): assert 0\ndef test_free(): pass\n"
    )
    plugin = ["--disable-plugin-autoload", "-p", "eval_pipeline.pytest_plugin"]
    command = [sys.executable, "-m", "pytest", *plugin, "--strict-markers", "-m", "not eval"]
    assert "1 passed, 1 deselected" in subprocess.check_output(command, cwd=tmp_path, text=True)


@pytest.mark.integration
def test_a_run_writes_its_files_and_adds_five_flipped_cases_to_the_score_asset(project, tmp_path):
    from dagster import AssetKey

    set_up_scripted_suite(project, build_cases(20))
    write_answers(project, {})
    project.commit()
    assert eval_pipeline.run(project.root / SUITE, "HEAD").score == 100
    write_answers(project, build_wrong_answers(*range(8)))
    project.commit()
    files = ("--junit", tmp_path / "ci/out.xml", "--markdown", tmp_path / "out.md")

    result = run_command(project, "run", SUITE, *files, "--json")
    assert (result.status, result.json["score"]) == (0, 60)
    assert ElementTree.parse(tmp_path / "ci/out.xml").find("testsuite").get("failures") == "8"
    with open_instance_for_command(project.root, project.open_store()) as instance:
        event = instance.get_latest_materialization_event(AssetKey("score"))
    metadata = {key: item.value for key, item in event.asset_materialization.metadata.items()}
    assert (metadata["score"], metadata["change"], metadata["verdict"]) == (60, -40, "regressed")
    assert metadata["cases_to_read"].count("| ok | no idea |") == 5
    assert "8 broke and 0 fixed" in metadata["summary"]
    assert metadata["summary"] in (tmp_path / "out.md").read_text()
