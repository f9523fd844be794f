import pytest

from eval_pipeline_tests.support.servers import DagsterServer

pytestmark = pytest.mark.integration

APPLICATION = """
import os, pathlib, threading

def answer(case):
    pathlib.Path(os.environ["STARTED_PATH"]).touch()
    threading.Event().wait()
"""


def test_stopping_the_server_during_a_run_prints_no_traceback(project, tmp_path):
    started_path = tmp_path / "started"
    project.set_environment(STARTED_PATH=str(started_path))
    project.write("app.py", APPLICATION)
    generation, watch = {"python": "app:answer"}, {"default_feeds": False, "model_lists": False}
    checks = [{"contains": "ok"}]
    project.write_suite(1, generation=generation, judge=None, checks=checks, watch=watch)
    project.commit()
    with DagsterServer(project.root, tmp_path / "serve.log") as ui_server:
        ui_server.wait_until(started_path.exists)
        assert ui_server.stop() == 0
        assert not ui_server.list_processes()
        assert ' File "' not in ui_server.log.read_text()
