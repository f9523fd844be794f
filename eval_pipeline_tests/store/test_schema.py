import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from eval_pipeline.errors import InvalidInputError
from eval_pipeline.store.database import (
    SCHEMA_REVISION,
    VERSION_TABLE,
    Store,
    StoreUnavailableError,
    build_alembic_config,
)
from eval_pipeline.store.draws import read_generations
from eval_pipeline.store.tables import metadata
from eval_pipeline_tests.support.project import SUITE
from eval_pipeline_tests.support.provider import Say


def test_the_migrations_build_the_tables_that_the_code_uses(project):
    with project.open_store().engine.begin() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, metadata) == []
    assert ScriptDirectory.from_config(build_alembic_config()).get_current_head() == SCHEMA_REVISION


def test_a_store_from_a_newer_release_is_rejected(project):
    with project.open_store().engine.begin() as connection:
        connection.exec_driver_sql(f"UPDATE {VERSION_TABLE} SET version_num = '9999'")
    with pytest.raises(InvalidInputError, match="newer release"):
        project.open_store()


def test_a_store_that_cannot_be_used_is_named_without_its_password(project):
    project.set_environment(EVALS_DATABASE_URL="postgres://evals:swordfish@127.0.0.1:9/evals")
    with pytest.raises(StoreUnavailableError, match=r"127\.0\.0\.1:9") as raised:
        Store.open(project.root)
    assert "swordfish" not in str(raised.value)
    project.set_environment(EVALS_DATABASE_URL="mysql://evals:swordfish@127.0.0.1:9/evals")
    with pytest.raises(InvalidInputError, match="must be postgresql"):
        Store.open(project.root)


@pytest.mark.integration
def test_postgres_stores_any_text_and_the_gate_needs_only_to_read(project, provider, postgres_url):
    text = "nul \x00 quote ' percent %s 注文"
    provider.intercept = lambda request: None if request.is_judge else Say(text)
    project.set_environment(EVALS_DATABASE_URL=postgres_url)
    project.write_suite(5)
    sha = project.commit()
    run = project.run_evals("run", SUITE, "--sha", sha, "--json").json
    assert read_generations(project.open_store(), run["run_id"])[0].answer.output == text
    url = sa.make_url(postgres_url)
    reader = f"{url.database}_reader"
    with project.open_store().engine.begin() as connection:
        assert connection.scalar(sa.text("SELECT status FROM runs")) == "SUCCESS"
        connection.exec_driver_sql(f"CREATE ROLE {reader} LOGIN PASSWORD 'reader'")
        connection.exec_driver_sql(f"GRANT SELECT ON ALL TABLES IN SCHEMA public TO {reader}")
    read_only = url.set(username=reader, password="reader").render_as_string(False)
    gate = project.run_evals("gate", SUITE, "--sha", sha, "--json", EVALS_DATABASE_URL=read_only)
    assert (gate.status, gate.json["score"]) == (0, 100)
