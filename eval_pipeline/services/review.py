"""Use cases of reviewing a judge's verdicts: the queues, labelling and the corrected score."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import lru_cache

from eval_pipeline.analysis.eligibility import Use, describe_defect, filter_usable
from eval_pipeline.analysis.metrics import load_pass_counts
from eval_pipeline.answer import Json
from eval_pipeline.curation.review import (
    Population,
    ScoreCorrection,
    build_population,
    correct_score,
    count_sampled_draws,
    find_doubtful_draws,
    index_labels,
)
from eval_pipeline.errors import CouldNotMeasure, InvalidInputError, NotFoundError
from eval_pipeline.reporting.cases import StoredDraw, read_draws
from eval_pipeline.services.workspace import Workspace
from eval_pipeline.stats.pass_counts import pool_pass_counts
from eval_pipeline.store import labels as label_store
from eval_pipeline.store.database import Store, StoreUnavailableError
from eval_pipeline.store.labels import Label, LabelValue, SamplingDesign
from eval_pipeline.store.records import Run
from eval_pipeline.store.runs import find_runs, get_run
from eval_pipeline.suite.lanes import GATE_LANES, LANES
from eval_pipeline.suite.loading import load_suite_file

READ_ONLY_MESSAGE = (
    "labels cannot be saved, because the database role in EVALS_DATABASE_URL is read-only. "
    "Grant it INSERT on evals_labels and USAGE on evals_labels_id_seq"
)
_MAX_RECENT_RUNS = 20
_HISTORY_RUN_COUNT = 3
_CACHED_RUN_COUNT = 4


@dataclass(frozen=True, slots=True)
class ReviewItem:
    """One draw to review. `index` is its index in the run's random order."""

    index: int
    draw: StoredDraw
    doubts: list[str]
    # Its labels so far, of any design, oldest first.
    labels: list[Label]


@dataclass(frozen=True, slots=True)
class ReviewState:
    """The progress of one queue of `run`. `item` is None when the queue is exhausted."""

    run: Run
    design: SamplingDesign
    item: ReviewItem | None
    previous_index: int | None
    reviewed_count: int
    queue_size: int
    judged_count: int
    correction: ScoreCorrection | None
    is_writable: bool


def select_review_run(workspace: Workspace, suite_name: str, run_id: str | None) -> Run | None:
    """Return the run `run_id` of `suite_name`, by default its latest reviewable run or None.

    The default prefers the lanes that feed the gate. Raises if `run_id` cannot be reviewed.
    """
    if run_id:
        run = get_run(workspace.store, run_id)
        if run.suite != suite_name:
            raise NotFoundError(f"{run.id} is a run of {run.suite}, not of {suite_name}")
        if defect := describe_defect(run, Use.REVIEW):
            raise CouldNotMeasure(f"{run.id} cannot be reviewed: it {defect}")
        return run
    for lanes in (GATE_LANES, list(LANES)):
        filters = {"suite": suite_name, "purpose": "lane", "status": "complete"}
        runs = find_runs(workspace.store, since=None, limit=_MAX_RECENT_RUNS, lane=lanes, **filters)
        if usable_runs := filter_usable(runs, Use.REVIEW):
            return usable_runs[0]
    return None


def list_sampled_runs(workspace: Workspace, suite_name: str) -> list[Run]:
    """Return the usable runs of `suite_name` that have a random sample, newest first."""
    run_ids = label_store.list_sampled_run_ids(workspace.store, suite_name)[:_MAX_RECENT_RUNS]
    return filter_usable(find_runs(workspace.store, id=run_ids), Use.REVIEW)


def get_review_state(
    workspace: Workspace, run: Run, design: SamplingDesign, index: int | None = None
) -> ReviewState:
    """Return the queue `design` of `run` at the draw `index`, by default the next unreviewed."""
    store = workspace.store
    population = _load_population(store, run.id, run.finished_at)
    labels = label_store.read_run_labels(store, run.suite, run.id)
    reviewed = index_labels(labels, design)
    doubts: dict[int, list[str]] = {}
    if design == "random":
        queue = list(range(len(population.draws)))
    else:
        doubts = _load_doubts(workspace, run.id, run.finished_at)
        sampled = {k for k, each in index_labels(labels, "random").items() if each.label != "skip"}
        queue = [each for each in doubts if population.draws[each].key not in sampled]
    pending = [each for each in queue if population.draws[each].key not in reviewed]
    if index is None:
        index = next(iter(pending), None)
    else:
        _validate_index(population, labels, design, index)
    item = None
    if index is not None:
        key = population.draws[index].key
        draw_labels = [each for each in labels if (each.case_id, each.draw) == key]
        item = ReviewItem(index, _read_draw(store, run, *key), doubts.get(index, []), draw_labels)
    earlier = queue[: queue.index(index)] if index is not None and index in queue else queue
    return ReviewState(
        run,
        design,
        item,
        previous_index=earlier[-1] if earlier else None,
        reviewed_count=len(queue) - len(pending),
        queue_size=len(queue),
        judged_count=len(population.draws),
        correction=correct_score(population, labels),
        is_writable=label_store.can_add_labels(store),
    )


def record_label(
    workspace: Workspace,
    run: Run,
    design: SamplingDesign,
    index: int,
    value: LabelValue,
    *,
    who: str,
    note: str = "",
) -> None:
    """Store `value` by `who` for the draw `index` of `run`, which the queue `design` selected."""
    store = workspace.store
    if not label_store.can_add_labels(store):
        raise CouldNotMeasure(READ_ONLY_MESSAGE)
    population = _load_population(store, run.id, run.finished_at)
    labels = label_store.read_run_labels(store, run.suite, run.id)
    _validate_index(population, labels, design, index)
    draw = _read_draw(store, run, *population.draws[index].key)
    if draw.answer is None and value != "skip":
        raise InvalidInputError(f"the answers of {run.id} were pruned. Review a newer run")
    label = Label(
        run.suite,
        run.id,
        draw.verdict.case_id,
        draw.verdict.draw,
        design,
        index,
        len(population.draws),
        draw.verdict.outcome,
        value,
        who,
        note,
        datetime.now(UTC),
    )
    try:
        label_store.add_label(store, label, _build_label_content(draw))
    except StoreUnavailableError as error:
        raise StoreUnavailableError(f"the label was not saved: {error}") from None


def find_corrected_score(
    workspace: Workspace, suite_name: str
) -> tuple[Run, ScoreCorrection] | None:
    """Return the newest run of `suite_name` with randomly sampled labels, and its correction."""
    store = workspace.store
    for run in list_sampled_runs(workspace, suite_name):
        labels = label_store.read_run_labels(store, suite_name, run.id)
        if correction := correct_score(_load_population(store, run.id, run.finished_at), labels):
            return run, correction
    return None


def export_labels(workspace: Workspace, suite_name: str) -> str:
    """Return the stored labels of `suite_name` as the text of a JSONL labels file."""
    # The labels file's reader imports the judge and the targets, which the pages do not need.
    from eval_pipeline.curation.stored_labels import format_jsonl, read_stored_rows

    return format_jsonl(read_stored_rows(workspace.store, suite_name))


def _validate_index(
    population: Population, labels: list[Label], design: SamplingDesign, index: int
) -> None:
    """Raise unless `index` is in `population` and, for the random sample, leaves no gap."""
    if not 0 <= index < len(population.draws):
        raise NotFoundError(f"there is no item {index}: the run has {len(population.draws)}")
    next_index = count_sampled_draws(population, index_labels(labels, "random"))
    if design == "random" and index > next_index:
        raise InvalidInputError(
            f"the random sample is reviewed in order: item {next_index} comes before item {index}"
        )


def _read_draw(store: Store, run: Run, case_id: str, draw_index: int) -> StoredDraw:
    draws = read_draws(store, run.id, [case_id])
    return next(each for each in draws if each.verdict.draw == draw_index)


def _build_label_content(draw: StoredDraw) -> Json | None:
    """Return the case and the answer of `draw` as a row of a labels file.

    It is None for a redacted answer, which differs from the one that the judge graded.
    """
    answer = draw.answer
    if answer is None or answer.redacted:
        return None
    content = draw.case | {"output": answer.output}
    if answer.tool_calls:
        content["tool_calls"] = [asdict(call) for call in answer.tool_calls]
    if answer.retrieved is not None:
        content["retrieved"] = [asdict(passage) for passage in answer.retrieved]
    if answer.transcript:
        content["answer_transcript"] = answer.transcript
    return content


@lru_cache(maxsize=_CACHED_RUN_COUNT)
def _load_population(store: Store, run_id: str, _finished_at: datetime | None) -> Population:
    """`_finished_at` is part of the cache key, because finishing a run again may add draws."""
    return build_population(run_id, label_store.read_draw_checks(store, run_id))


@lru_cache(maxsize=_CACHED_RUN_COUNT)
def _load_doubts(
    workspace: Workspace, run_id: str, finished_at: datetime | None
) -> dict[int, list[str]]:
    store = workspace.store
    run = get_run(store, run_id)
    filters = {"suite": run.suite, "lane": run.lane, "instrument": run.instrument}
    recent_runs = find_runs(store, since=None, limit=_MAX_RECENT_RUNS, purpose="lane", **filters)
    others = [each for each in filter_usable(recent_runs, Use.REVIEW) if each.id != run_id]
    history = pool_pass_counts(
        load_pass_counts(store, other.id)[0] for other in others[:_HISTORY_RUN_COUNT]
    )
    criteria = {}
    path = workspace.find_suite_by_name(run.suite)
    with suppress(InvalidInputError):
        if path and (judge := load_suite_file(path).judge):
            criteria = judge.criteria
    return find_doubtful_draws(_load_population(store, run_id, finished_at), history, criteria)
