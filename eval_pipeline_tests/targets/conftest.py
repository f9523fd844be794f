import pytest

from eval_pipeline_tests.targets.harness import Application


@pytest.fixture
def app(tmp_path):
    return Application(tmp_path / "application")
