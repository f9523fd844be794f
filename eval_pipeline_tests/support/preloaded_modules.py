"""Imported once by the fork server, so that the commands that it forks start at once."""

import gc
from functools import cache
from importlib import import_module
from importlib.resources import files

import alembic.util
from alembic.script import ScriptDirectory

MODULES = """
    aiohttp alembic.command anthropic dagster dagster._core.execution.execute_in_process
    dagster._core.storage.event_log dagster._core.storage.runs dagster._core.storage.schedules
    dagster_postgres genai_prices.data httpx jinja2.sandbox jsonschema numpy openai pandas
    pydantic_settings pytest rich.table slack_sdk sqlalchemy.dialects.postgresql
    sqlalchemy.dialects.sqlite typer upath uvloop yaml
    eval_pipeline.cli.app eval_pipeline.cli.gate eval_pipeline.cli.monitoring
    eval_pipeline.cli.reports eval_pipeline.cli.run eval_pipeline.orchestration.in_process
    eval_pipeline.alerts.score_conditions eval_pipeline.targets.application
"""


def cache_dagster_migrations():
    """Load Dagster's 80 migration scripts once. A new instance would load them ten times."""
    load_file = alembic.util.load_python_file
    load_once = cache(load_file)
    alembic.util.load_python_file = lambda directory, name: (
        load_file if name == "env.py" else load_once
    )(directory, name)
    ScriptDirectory(str(files("dagster") / "_core/storage/alembic")).get_heads()


gc.disable()
for module_name in MODULES.split():
    import_module(module_name)
cache_dagster_migrations()
gc.freeze()
gc.enable()
