"""Reads and writes experiments. Each is one state of its suite; its runs are ordinary runs."""

import re
from dataclasses import dataclass, field
from datetime import datetime

import sqlalchemy as sa
from pydantic import TypeAdapter

from eval_pipeline.answer import Json
from eval_pipeline.errors import NotFoundError
from eval_pipeline.store import tables
from eval_pipeline.store.database import Store
from eval_pipeline.store.events import save_state
from eval_pipeline.store.records import Run
from eval_pipeline.store.runs import find_runs, get_run

ID_PREFIX = "exp-"
_STATE = tables.state


@dataclass(frozen=True, slots=True)
class Experiment:
    """Variants of one suite that run on the same cases."""

    id: str
    suite: str
    # Relative to the repository's root.
    suite_path: str
    lane: str
    created_at: datetime
    # Only an unfinished experiment with the same key is resumed.
    resume_key: str
    # In the order given: the name of each variant, and the settings that it changes.
    variants: list[tuple[str, dict[str, str]]]
    baseline: str
    margin: float
    estimated_usd: float | None
    # The `ExperimentOutput` after its latest attempt, so that a page need not compute it.
    result: Json | None = None
    # By variant name: a hash of all that determines its run. Absent if nothing identifies that.
    variant_keys: dict[str, str] = field(default_factory=dict)
    # By variant name: the run of an earlier experiment that replaces a run of its own.
    reused_run_ids: dict[str, str] = field(default_factory=dict)

    def format_occasion(self, index: int) -> str:
        """Return the `Run.occasion` of the runs of the variant at `index`."""
        return f"{self.id} {index}"


def is_experiment_id(name: str) -> bool:
    """Return True if `name` has the format of an experiment's id."""
    return bool(re.fullmatch(rf"{ID_PREFIX}[0-9a-f]{{10}}", name))


def save_experiment(store: Store, experiment: Experiment) -> None:
    """Insert or replace `experiment`."""
    save_state(store, experiment.suite, experiment.id, experiment)


def get_experiment(store: Store, experiment_id: str) -> Experiment:
    """Return the experiment with `experiment_id`, or raise `NotFoundError`."""
    if is_experiment_id(experiment_id) and (
        found := _read_experiments(store, _STATE.c.name == experiment_id)
    ):
        return found[0]
    raise NotFoundError(f"there is no experiment {experiment_id}")


def list_experiments(store: Store, suite: str, since: datetime | None = None) -> list[Experiment]:
    """Return the experiments of `suite` that were last written after `since`, newest first."""
    conditions = [_STATE.c.suite == suite, _STATE.c.name.startswith(ID_PREFIX)]
    return _read_experiments(store, *conditions, *([_STATE.c.updated_at > since] if since else []))


def find_experiment_runs(store: Store, experiment: Experiment) -> list[Run]:
    """Return every run that `experiment` started, including abandoned ones, newest first."""
    occasions = list(map(experiment.format_occasion, range(len(experiment.variants))))
    return find_runs(store, suite=experiment.suite, purpose="experiment", occasion=occasions)


def find_variant_runs(store: Store, experiment: Experiment) -> dict[str, Run | None]:
    """Return, by variant name, its reused run or else its newest run in `experiment`, or None."""
    runs = find_experiment_runs(store, experiment)
    own_runs = {
        name: next((run for run in runs if run.occasion == experiment.format_occasion(index)), None)
        for index, (name, _) in enumerate(experiment.variants)
    }
    return own_runs | {
        name: get_run(store, run_id) for name, run_id in experiment.reused_run_ids.items()
    }


def _read_experiments(store: Store, *conditions: sa.ColumnElement[bool]) -> list[Experiment]:
    rows = store.fetch_rows(sa.select(_STATE.c.value).where(*conditions))
    experiments = TypeAdapter(list[Experiment]).validate_python([row.value for row in rows])
    return sorted(experiments, key=lambda experiment: experiment.created_at, reverse=True)
