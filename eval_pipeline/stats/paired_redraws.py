"""Decide whether one commit is worse than another by redrawing both. No history is needed.

The total and each segment go through the same steps, and share their rounds of redraws:

1. Screening redraws the cases that passed on base and failed on head, for as long as each keeps
   doing so. It accumulates an e-value against "no case changed", which is valid however the cases
   and the stopping time are chosen.
2. Once some cases are shown to have broken, the cases that failed on base and passed on head are
   screened in the same way. If few of them are really fixed, the group has regressed.
3. Otherwise every case on which the initial draws disagreed is redrawn until the sign of the net
   change is clear.
4. A drop that is spread too thinly for screening to see gets one census of the group's cases.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from math import comb, exp, fsum, hypot, inf, log, sqrt
from typing import Literal

from eval_pipeline.stats.estimators import ContingencyTable, compute_drop_p_value
from eval_pipeline.stats.paired import Change, PairedComparison, compare_pass_counts
from eval_pipeline.stats.pass_counts import (
    NO_DRAWS,
    Interval,
    PassCount,
    PassCountsByCase,
    SegmentByCase,
    compute_critical_z,
    filter_measured,
    group_by_segment,
    pool_pass_counts,
)

type PairRedrawFunction = Callable[[Mapping[str, int]], tuple[PassCountsByCase, PassCountsByCase]]
"""Draws each case that many times on base and on head, and returns only the new draws."""

# Draws on each commit for each case, by round.
SCREENING_ROUNDS = (1, 2, 3, 4, 6)
# Redraws on each commit that a case has had in all, by round.
FIX_SCREENING_TOTALS, ESTIMATION_TOTALS = (1, 3, 6), (10, 18, 30)
CENSUS_DRAWS = 2
# Bounds on the chance that unchanged commits are called regressed. Segments share theirs.
_SCREENING_ALPHA, _CENSUS_ALPHA = 0.004, 0.001
_CENSUS_SUSPICION = 0.025
# The alternative: this share of the suspected cases have this odds ratio of passing on base.
_BROKEN_SHARES, _BROKEN_ODDS_RATIO = (0.1, 0.4), 100
# Fixed cases that are worth less than this share of the broken ones cannot make up for them.
_NEGLIGIBLE_FIX_SHARE = 0.35
# History is ignored for a case if its pass rate is this far from unanimous draws on base.
_MAX_HISTORY_DISTANCE = 0.25
_CRITICAL_Z, _FINAL_CRITICAL_Z, _FUTILITY_Z = 3.4, 3.0, 0.5
# A segment's drop must exceed this multiple of what offsetting changes give it by chance.
_SCATTER_Z = 4.5
# In cases squared: what a case that screening dismissed may still have changed by.
_DISMISSED_VARIANCE = 0.06
# A lower chance of disagreeing would give one rare failure the weight of a broken case.
_MIN_DISAGREEMENT = 0.35
# A round that returns a smaller share of its draws can confirm a drop, but cannot rule one out.
_MIN_ROUND_COMPLETION = 0.9


@dataclass(frozen=True, slots=True)
class GroupResult:
    """The result for the total or for one segment. Figures are in points."""

    status: Literal["regressed", "no_evidence", "unconfirmed"]
    # The estimated drop and its standard error. None if too few cases were redrawn to improve on
    # the initial draws, which is never so for a regression.
    drop: float | None = None
    standard_error: float | None = None


@dataclass(frozen=True, slots=True)
class RedrawResult:
    """The decision for the total and each segment, and the redraws that it took."""

    overall: GroupResult
    segments: dict[str, GroupResult]
    base_redraws: PassCountsByCase
    head_redraws: PassCountsByCase

    @property
    def redraw_count(self) -> int:
        """The number of measured redraws on both commits together."""
        sides = (self.base_redraws, self.head_redraws)
        return sum(count.draws for side in sides for count in side.values())

    @property
    def is_complete(self) -> bool:
        """Whether every group had the redraws that its decision needed."""
        groups = (self.overall, *self.segments.values())
        return all(group.status != "unconfirmed" for group in groups)


def compare_with_redraws(
    base: PassCountsByCase,
    head: PassCountsByCase,
    redraw: PairRedrawFunction,
    *,
    segments: SegmentByCase | None = None,
    history: PassCountsByCase | None = None,
) -> RedrawResult:
    """Return whether `head` regressed from `base`, in total and in each of `segments`.

    `base` and `head` are the commits' initial draws; only their common cases count. `history` holds
    further draws that stand for base, such as main's earlier runs. It saves redraws, and is never
    enough by itself to confirm a regression.
    """
    draws = _PairedDraws(filter_measured(base), filter_measured(head), history or {}, redraw)
    by_segment = group_by_segment(draws.cases, segments)
    overall = _Group(draws.cases, 1)
    named = {name: _Group(cases, len(by_segment)) for name, cases in by_segment.items()}
    if len(named) == 1 and all(group.cases == overall.cases for group in named.values()):
        named = dict.fromkeys(named, overall)
    groups = list(dict.fromkeys([overall, *named.values()]))
    broken = _screen_for_broken_cases(draws, groups)
    _estimate_net_drops(draws, _screen_for_fixed_cases(draws, broken))
    _run_census(draws, [group for group in groups if group.result.status == "no_evidence"])
    results = {name: group.result for name, group in named.items()}
    return RedrawResult(overall.result, results, draws.base_redraws, draws.head_redraws)


def apply_redraw_result(
    comparison: PairedComparison,
    base: PassCountsByCase,
    head: PassCountsByCase,
    result: RedrawResult,
) -> PairedComparison:
    """Return `comparison` of the initial draws `base` and `head`, as decided by `result`.

    Estimates from the redraws replace the initial ones, and flips that they refute are removed.
    """
    pooled = compare_pass_counts(
        pool_pass_counts([base, result.base_redraws]), pool_pass_counts([head, result.head_redraws])
    ).overall
    broke, fixed = set(pooled.broke), set(pooled.fixed)
    case_count = comparison.overall.cases
    paired = filter_measured(base).keys() & filter_measured(head).keys()
    flip_rate = fsum((base[case].rate - head[case].rate) ** 2 for case in paired) / case_count
    detectable_cases = compute_detectable_redraw_drop(case_count, flip_rate) * case_count / 100

    def update_change(change: Change, group: GroupResult, family_size: int) -> Change:
        if group.drop is not None and group.standard_error is not None:
            half_width = compute_critical_z(1 - 0.05 / family_size) * group.standard_error
            delta = max(-100.0, min(100.0, 0 - group.drop))
            bounds = max(-100.0, delta - half_width), min(100.0, delta + half_width)
            change = replace(change, delta=delta, interval=Interval(*bounds))
        return replace(
            change.align_with_decision(group.status),
            broke=tuple(case for case in change.broke if case in broke),
            fixed=tuple(case for case in change.fixed if case in fixed),
            detectable_drop=min(100.0, 100 * detectable_cases / change.cases),
        )

    segments = {
        name: update_change(change, result.segments[name], len(comparison.segments))
        for name, change in comparison.segments.items()
    }
    return replace(
        comparison,
        overall=update_change(comparison.overall, result.overall, 1),
        segments=dict(sorted(segments.items(), key=lambda item: (-abs(item[1].delta), item[0]))),
    )


def compute_detectable_redraw_drop(case_count: int, flip_rate: float) -> float:
    """Return the smallest drop, in points, that `compare_with_redraws` finds 80% of the time.

    `flip_rate` is the share of verdicts that differ between two runs, from 0 to 1. The figure is
    for a drop in which cases stop passing. The power law is fitted to the `redraws` simulation.
    """
    broken_cases = max(1.0, 0.35 * float((case_count * flip_rate) ** 0.72))
    return min(100.0, 100 * broken_cases / case_count)


def compute_default_max_redraws(case_count: int) -> int:
    """Return the default bound on the redraws of both commits, for `case_count` paired cases."""
    return max(1000, 20 * case_count)


@dataclass(eq=False, slots=True)
class _Group:
    cases: list[str]
    # The number of groups that share one bound on false alarms.
    family_size: int
    result: GroupResult = GroupResult("no_evidence")

    def select(self, cases: Iterable[str]) -> list[str]:
        members = set(self.cases)
        return [case for case in cases if case in members]


class _PairedDraws:
    """Both commits' draws so far."""

    def __init__(
        self,
        base: PassCountsByCase,
        head: PassCountsByCase,
        history: PassCountsByCase,
        redraw: PairRedrawFunction,
    ) -> None:
        self.base, self.head, self.history, self._redraw = base, head, history, redraw
        self.cases = [case for case in head if case in base]
        self.discordant = [case for case in self.cases if base[case].rate != head[case].rate]
        self.base_redraws: PassCountsByCase = {}
        self.head_redraws: PassCountsByCase = {}
        # Cases that lack draws that were requested.
        self.incomplete: set[str] = set()

    def draw_round(self, request: Mapping[str, int]) -> tuple[PassCountsByCase, PassCountsByCase]:
        base, head = self._redraw(request) if request else ({}, {})
        self.base_redraws = pool_pass_counts([self.base_redraws, base])
        self.head_redraws = pool_pass_counts([self.head_redraws, head])
        missing = [
            case
            for case, count in request.items()
            if min(base.get(case, NO_DRAWS).draws, head.get(case, NO_DRAWS).draws) < count
        ]
        if len(missing) > (1 - _MIN_ROUND_COMPLETION) * len(request):
            self.incomplete.update(missing)
        return base, head

    def draw_up_to(self, cases: Iterable[str], total: int) -> None:
        counts = {case: total - self.head_redraws.get(case, NO_DRAWS).draws for case in cases}
        self.draw_round({case: count for case, count in counts.items() if count > 0})

    def get_redraws(self, case: str) -> tuple[PassCount, PassCount]:
        """Return the draws of `case` that had no part in selecting it, on base and on head."""
        base, history = self.base_redraws.get(case, NO_DRAWS), self.history.get(case, NO_DRAWS)
        own_rate = _add(base, self.base[case]).rate
        # Otherwise reverting a recent fix would be dismissed, since the case used to fail.
        is_outdated = (
            history.draws
            and own_rate in (0, 1)
            and abs(history.rate - own_rate) > _MAX_HISTORY_DISTANCE
        )
        return base if is_outdated else _add(base, history), self.head_redraws.get(case, NO_DRAWS)

    def compute_rate_drop(self, case: str) -> float:
        base, head = self.get_redraws(case)
        return _add(base, self.base[case]).rate - _add(head, self.head[case]).rate

    def mark_if_incomplete(self, group: _Group) -> None:
        if not self.incomplete.isdisjoint(group.cases):
            group.result = GroupResult("unconfirmed")


def _screen_for_broken_cases(draws: _PairedDraws, groups: list[_Group]) -> list[_Group]:
    """Return the groups in which some cases are shown to pass less often on head."""
    log_ratios: dict[str, float] = {}
    undecided = list(groups)
    suspects = [case for case in draws.cases if draws.base[case].rate > draws.head[case].rate]
    for draw_count in SCREENING_ROUNDS:
        open_cases = {case for group in undecided for case in group.cases}
        suspects = [c for c in suspects if c in open_cases and draws.compute_rate_drop(c) >= 0.5]
        base, head = draws.draw_round(dict.fromkeys(suspects, draw_count))
        for case in suspects:
            log_ratio = _compute_log_ratio(base.get(case, NO_DRAWS), head.get(case, NO_DRAWS))
            log_ratios[case] = log_ratios.get(case, 0) + log_ratio
        undecided = [group for group in undecided if not _has_broken_cases(group, log_ratios)]
    for group in undecided:
        draws.mark_if_incomplete(group)
    return [group for group in groups if group not in undecided]


@cache
def _compute_log_ratio(base: PassCount, head: PassCount) -> float:
    """Return the log likelihood ratio of "broken" to "unchanged", given one round's passes."""
    passes = base.passes + head.passes
    splits = range(max(0, passes - head.draws), min(base.draws, passes) + 1)
    weights = {
        split: comb(base.draws, split) * comb(head.draws, passes - split) for split in splits
    }
    tilted = fsum(w * _BROKEN_ODDS_RATIO ** (split - base.passes) for split, w in weights.items())
    return log(sum(weights.values()) / tilted)


def _has_broken_cases(group: _Group, log_ratios: Mapping[str, float]) -> bool:
    ratios = [exp(log_ratios[case]) for case in group.cases if case in log_ratios]
    log_e_value = max(
        fsum(log(1 - share + share * ratio) for ratio in ratios) for share in _BROKEN_SHARES
    )
    return log_e_value > log(len(_BROKEN_SHARES) * group.family_size / _SCREENING_ALPHA)


def _screen_for_fixed_cases(draws: _PairedDraws, groups: list[_Group]) -> list[_Group]:
    """Mark those of `groups` whose fixed cases are negligible as regressed; return the others."""
    if not groups:
        return []
    changed = draws.discordant
    for total in FIX_SCREENING_TOTALS:
        # The last round is only for cases whose draws do not all agree.
        limit = 1 if total == FIX_SCREENING_TOTALS[-1] else inf
        draws.draw_up_to((c for c in changed if abs(draws.compute_rate_drop(c)) < limit), total)
        changed = [case for case in changed if abs(draws.compute_rate_drop(case)) >= 0.5]
    estimates = {case: _estimate_case_drop(draws, case) for case in changed}
    gained = -fsum(drop for drop, _ in estimates.values() if drop < 0)
    for group in groups:
        members = [
            estimates.get(case, (0.0, _DISMISSED_VARIANCE))
            for case in group.select(draws.discordant)
        ]
        lost = fsum(drop for drop, _ in members if drop > 0)
        if gained < _NEGLIGIBLE_FIX_SHARE * lost:
            group.result = GroupResult("regressed", *_sum_estimates(members, len(group.cases)))
    return [group for group in groups if group.result.status != "regressed"]


def _estimate_net_drops(draws: _PairedDraws, groups: list[_Group]) -> None:
    """Mark each of `groups` as regressed unless fixed cases make up for its broken ones."""
    for total in ESTIMATION_TOTALS:
        cases = dict.fromkeys(case for group in groups for case in group.select(draws.discordant))
        is_first = total == ESTIMATION_TOTALS[0]
        draws.draw_up_to((c for c in cases if is_first or _estimate_case_drop(draws, c)[1]), total)
        estimates = {case: _estimate_case_drop(draws, case) for case in draws.discordant}
        critical_z = _FINAL_CRITICAL_Z if total == ESTIMATION_TOTALS[-1] else _CRITICAL_Z
        for group in list(groups):
            members = [estimates[case] for case in group.select(draws.discordant)]
            drop, error = _sum_estimates(members, len(group.cases))
            scatter = _compute_scatter(estimates.values(), len(group.cases), len(draws.cases))
            if drop > critical_z * error and drop > _SCATTER_Z * scatter:
                group.result = GroupResult("regressed", drop, error)
            else:
                group.result = GroupResult("no_evidence", drop, hypot(error, scatter))
                draws.mark_if_incomplete(group)
            is_futile = drop <= _FUTILITY_Z * error or drop + error < _SCATTER_Z * scatter
            if group.result.status != "no_evidence" or is_futile:
                groups.remove(group)


def _compute_scatter(
    estimates: Iterable[tuple[float, float]], group_size: int, case_count: int
) -> float:
    """Return the standard deviation, in points, that offsetting changes alone give one group.

    A commit that fixes as many cases as it breaks leaves some segments lower by chance.
    """
    drops = [drop for drop, _ in estimates]
    lost, gained = (fsum(sign * d for d in drops if sign * d >= 0.5) for sign in (1, -1))
    # Partial fixes are too small to count one by one, but show in the net drop.
    offsetting = min(lost, max(gained, lost - fsum(drops)))
    share = group_size / case_count
    return 100 * sqrt(2 * offsetting * share * (1 - share)) / group_size


def _estimate_case_drop(draws: _PairedDraws, case: str) -> tuple[float, float]:
    """Return the drop, in cases, that a discordant `case` stands for, and its variance.

    A case is redrawn only if its initial draws disagree, so it is weighted by the inverse of the
    chance of that (Horvitz-Thompson): it also stands for like cases that happened to agree.
    """
    base, head = draws.get_redraws(case)
    if not base.draws or not head.draws:
        return draws.base[case].rate - draws.head[case].rate, 1.0
    agreement = fsum(
        base_rate ** draws.base[case].draws * head_rate ** draws.head[case].draws
        for base_rate, head_rate in ((base.rate, head.rate), (1 - base.rate, 1 - head.rate))
    )
    weight = 1 / max(1 - agreement, _MIN_DISAGREEMENT)
    variance = fsum(_compute_rate_variance(count) for count in (base, head))
    drop = base.rate - head.rate
    # Which of the like cases were redrawn is itself chance, and more redraws do not reduce that.
    selection_variance = weight * (weight - 1) * max(0, drop**2 - variance)
    return weight * drop, weight**2 * variance + selection_variance


def _run_census(draws: _PairedDraws, groups: list[_Group]) -> None:
    """Redraw every case of each group whose initial draws suggest a thinly spread drop."""
    suspicious = [
        group
        for group in groups
        if _compute_p_value(group, draws.base, draws.head) < _CENSUS_SUSPICION / group.family_size
    ]
    base, head = draws.draw_round({c: CENSUS_DRAWS for group in suspicious for c in group.cases})
    pooled = pool_pass_counts([draws.base, base]), pool_pass_counts([draws.head, head])
    for group in suspicious:
        # The census must repeat the drop by itself, so that an outage in one run is no regression.
        if (
            _compute_p_value(group, base, head) < 0.05
            and _compute_p_value(group, *pooled) < _CENSUS_ALPHA / group.family_size
        ):
            group.result = GroupResult("regressed", *_estimate_census_drop(group, *pooled))
            continue
        if any(case in base and case in head for case in group.cases):
            group.result = GroupResult("no_evidence", *_estimate_census_drop(group, base, head))
        draws.mark_if_incomplete(group)


def _estimate_census_drop(
    group: _Group, base: PassCountsByCase, head: PassCountsByCase
) -> tuple[float, float]:
    pairs = [(base[case], head[case]) for case in group.cases if case in base and case in head]
    estimates = [
        (old.rate - new.rate, _compute_rate_variance(old) + _compute_rate_variance(new))
        for old, new in pairs
    ]
    return _sum_estimates(estimates, len(pairs))


def _compute_p_value(group: _Group, base: PassCountsByCase, head: PassCountsByCase) -> float:
    common = (case for case in group.cases if case in base and case in head)
    return compute_drop_p_value(ContingencyTable(base[case], head[case]) for case in common)


def _sum_estimates(
    estimates: Iterable[tuple[float, float]], case_count: int
) -> tuple[float, float]:
    """Return the drop and its standard error in points, from each case's drop and variance."""
    drop, variance = map(fsum, zip(*estimates, strict=True))
    return round(100 * drop / case_count, 9), 100 * sqrt(variance) / case_count


def _compute_rate_variance(count: PassCount) -> float:
    return count.flip_chance / 2 / count.draws if count.draws > 1 else 0.25


def _add(first: PassCount, second: PassCount) -> PassCount:
    return PassCount(first.passes + second.passes, first.draws + second.draws)
