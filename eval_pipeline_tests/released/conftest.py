import pytest

from eval_pipeline_tests.released.restoring import ReleasedStore


@pytest.fixture
def sqlite_store(project, provider):
    project.set_environment(SLACK_WEBHOOK_URL=f"{provider.url}/slack")
    return ReleasedStore(project)


@pytest.fixture
def postgres_store(postgres_url, project, provider):
    project.set_environment(SLACK_WEBHOOK_URL=f"{provider.url}/slack")
    return ReleasedStore(project, postgres_url)


@pytest.fixture(params=["sqlite_store", "postgres_store"])
def store(request):
    return request.getfixturevalue(request.param)
