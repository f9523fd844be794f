"""Asks the judge which of two runs' stored answers is better, for each case in both orders."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from eval_pipeline.analysis.eligibility import Use, filter_usable
from eval_pipeline.analysis.references import is_run_id
from eval_pipeline.answer import Answer
from eval_pipeline.conversions import as_text
from eval_pipeline.engine.judge_runner import (
    Job,
    JudgeRunner,
    JudgeSetup,
    NoVerdict,
)
from eval_pipeline.engine.request import hash_case_input
from eval_pipeline.engine.summary import has_too_many_unmeasured
from eval_pipeline.errors import CouldNotMeasure, InvalidInputError
from eval_pipeline.judge.pairwise import PairwiseChoice, PairwiseJudge
from eval_pipeline.judge.rubric import RubricJudge
from eval_pipeline.stats.agreement import BothOrders, Choice, PreferenceCounts, count_preferences
from eval_pipeline.store.database import Store
from eval_pipeline.store.draws import read_generations, read_verdicts
from eval_pipeline.store.records import Generation, Run
from eval_pipeline.store.runs import find_runs, get_run
from eval_pipeline.suite.case import Case
from eval_pipeline.suite.dataset import Dataset
from eval_pipeline.suite.lanes import CORE_LANE, GATE_LANES, get_lane
from eval_pipeline.suite.loading import Suite

# The lane under which the cost is recorded. It is not a row of LANES.
_COST_LANE = "pairwise"
_DEFAULT_LANES = (*GATE_LANES, CORE_LANE.name)
_CASES_PER_READ = 64
_MAX_TEXT_LENGTH = 400


@dataclass(slots=True)
class AnswerPair:
    """One case's two answers. The texts are truncated, so that a report has a bounded size."""

    id: str
    segment: str
    input: str
    base: str
    head: str
    orders: BothOrders = field(default=BothOrders(None, None))
    # Why the judge was not asked; otherwise its reason, or the lack of one, for each order.
    unjudged: str | None = None
    reasons: tuple[str, ...] = ()


@dataclass(frozen=True)
class Preferences:
    """The judged pairs of two runs. `cause` is the commonest reason for an unmeasured pair."""

    base: Run
    head: Run
    pairs: list[AnswerPair]
    # Cases that one of the runs lacks, or whose input has changed since.
    left_out: int
    cost_usd: float | None
    judge_models: list[str]
    cause: str | None

    @property
    def complete(self) -> bool:
        return not has_too_many_unmeasured(
            count_pair_preferences(self.pairs).unmeasured, len(self.pairs)
        )


def count_pair_preferences(
    pairs: Iterable[AnswerPair], *, judged_only: bool = False
) -> PreferenceCounts:
    """Return the counts over `pairs`; with `judged_only`, over those that the judge was shown.

    Position bias is a property of the judge, so it needs `judged_only`.
    """
    return count_preferences(pair.orders for pair in pairs if not (judged_only and pair.unjudged))


def combine_orders(
    results: Iterable[PairwiseChoice | NoVerdict],
) -> tuple[BothOrders, tuple[str, ...]]:
    """Return the choices and reasons in `results`: base shown first, then head shown first."""
    sides: list[Choice | None] = []
    reasons = []
    for result in results:
        sides.append(result.side if isinstance(result, PairwiseChoice) else None)
        reasons.append(
            result.reason
            if isinstance(result, PairwiseChoice)
            else describe_missing_verdicts(result)
        )
    return BothOrders(*sides), tuple(reason[:_MAX_TEXT_LENGTH] for reason in reasons)


def describe_missing_verdicts(missing: NoVerdict) -> str:
    """Return the cause of `missing`, followed by the judge's reply if there was one."""
    return missing.cause + (f". It said: {missing.reply}" if missing.reply else "")


def judge_preferences(
    suite: Suite, store: Store, base_ref: str, head_ref: str, lane: str | None = None
) -> Preferences:
    """Return the judge's preferences between `base_ref` and `head_ref`: full shas or run ids."""
    setup = JudgeSetup.from_suite(suite)
    refs = [base_ref, head_ref]
    runs = {ref: _get_complete_run(suite, store, ref) for ref in refs if is_run_id(ref)}
    if base_ref != head_ref and (shas := [ref for ref in refs if ref not in runs]):
        runs |= zip(shas, _find_commit_runs(suite, store, shas, lane), strict=True)
    if base_ref == head_ref or runs[base_ref].id == runs[head_ref].id:
        name = runs[base_ref].id if runs else base_ref[:7]
        raise InvalidInputError(f"BASE and HEAD are both {name}. Name two commits or two runs.")
    base, head = runs[base_ref], runs[head_ref]
    judge = PairwiseJudge(RubricJudge(setup.settings, setup.rubric))
    dataset = suite.get_dataset(get_lane(head.lane))
    pairs: list[AnswerPair] = []

    def iter_jobs() -> Iterator[Job[PairwiseChoice]]:
        for case, old, new in _iter_stored_pairs(store, dataset, base, head):
            texts = (as_text(case.input), _format_generation(old), _format_generation(new))
            input_text, base_text, head_text = (text[:_MAX_TEXT_LENGTH] for text in texts)
            pair = AnswerPair(case.id, case.segment, input_text, base_text, head_text)
            pairs.append(pair)
            if answers := _resolve_without_judge(pair, judge, old, new):
                for base_first in (True, False):
                    yield partial(judge.choose, case, suite.get_checks(case), answers, base_first)

    judged = JudgeRunner(suite, store, _COST_LANE).run(setup, iter_jobs(), 2 * len(dataset.refs))
    if not pairs:
        raise CouldNotMeasure(
            "the two runs have no case of the current dataset in common. Run:\n"
            + _format_run_commands(suite, [base.sha, head.sha], lane)
        )
    results = iter(judged.results)
    for pair in pairs:
        if not pair.unjudged:
            pair.orders, pair.reasons = combine_orders(islice(results, 2))
    unanswered = (pair.unjudged for pair in pairs if pair.orders.outcome is None)
    return Preferences(
        base,
        head,
        pairs,
        left_out=len(dataset.refs) - len(pairs),
        cost_usd=judged.spend.known_usd,
        judge_models=sorted(judged.models),
        cause=judged.most_frequent_cause or next(unanswered, None),
    )


def _get_complete_run(suite: Suite, store: Store, run_id: str) -> Run:
    run = get_run(store, run_id)
    if run.suite != suite.name:
        raise InvalidInputError(f"{run_id} is a run of {run.suite}, not of {suite.name}")
    if run.status != "complete":
        raise CouldNotMeasure(f"{run_id} is incomplete ({run.incomplete_reason})")
    return run


def _find_commit_runs(suite: Suite, store: Store, shas: list[str], lane: str | None) -> list[Run]:
    """Return each commit's newest usable run. Answers do not depend on the instrument."""
    lanes = [get_lane(lane).name] if lane else _DEFAULT_LANES
    stored = find_runs(
        store, suite=suite.name, sha=shas, lane=lanes, purpose="lane", status="complete"
    )
    usable = filter_usable(stored, Use.PAIRWISE_JUDGING)
    usable.sort(key=lambda run: run.lane == CORE_LANE.name)
    found = {sha: next((run for run in usable if run.sha == sha), None) for sha in shas}
    if missing := [sha for sha in shas if not found[sha]]:
        raise CouldNotMeasure(
            f"no complete run holds the answers of {' or '.join(sha[:7] for sha in missing)}. "
            f"Run:\n{_format_run_commands(suite, missing, lane)}"
        )
    return [run for run in found.values() if run]


def _format_run_commands(suite: Suite, shas: list[str], lane: str | None) -> str:
    option = f" --lane {lane}" if lane else ""
    return "\n".join(f"  evals run {suite.relative_path} --sha {sha[:7]}{option}" for sha in shas)


def _iter_stored_pairs(
    store: Store, dataset: Dataset, base: Run, head: Run
) -> Iterator[tuple[Case, Generation | None, Generation | None]]:
    """Yield one draw of each case from each run, since the case is the unit of the interval."""
    old_ids, new_ids = ({v.case_id for v in read_verdicts(store, run.id)} for run in (base, head))
    cases = (case for _, case in dataset.iter_cases(old_ids & new_ids))
    while chunk := {case.id: case for case in islice(cases, _CASES_PER_READ)}:
        old, new = (
            _index_first_draws(read_generations(store, run.id, chunk)) for run in (base, head)
        )
        for id, case in chunk.items():
            sides = old.get(id), new.get(id)
            if all(side.input_digest == hash_case_input(case) for side in sides if side):
                yield case, *sides


def _index_first_draws(generations: list[Generation]) -> dict[str, Generation]:
    return {each.case_id: each for each in sorted(generations, key=lambda each: -each.draw)}


def _resolve_without_judge(
    pair: AnswerPair, judge: PairwiseJudge, old: Generation | None, new: Generation | None
) -> tuple[Answer, Answer] | None:
    """Fill in `pair` if it needs no judge. Otherwise return the answers to show the judge."""
    if old is None or new is None:
        pair.unjudged = "an answer could not be measured in its run"
        return None
    base, head = (None if side.error is not None else side.answer for side in (old, new))
    if base and head and not judge.is_indistinguishable(base, head):
        return base, head
    winner: Choice = "tie" if bool(base) == bool(head) else "base" if base else "head"
    pair.orders = BothOrders(winner, winner)
    pair.unjudged = "the same answer" if base and head else "an application error"
    return None


def _format_generation(generation: Generation | None) -> str:
    if generation and generation.error is not None:
        return f"application error: {generation.error[-_MAX_TEXT_LENGTH // 2 :]}"
    return generation.answer.output if generation and generation.answer else ""
