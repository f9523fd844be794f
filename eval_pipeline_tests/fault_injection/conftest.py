import pytest

from eval_pipeline_tests.fault_injection.fixtures import Scenario


@pytest.fixture(params=["sqlite", "postgres"])
def database(request):
    return request.getfixturevalue("postgres_url") if request.param == "postgres" else None


@pytest.fixture
def scenario(database, project, provider, tmp_path):
    if database:
        project.set_environment(EVALS_DATABASE_URL=database)
    return Scenario(project, provider, tmp_path / "temp")
