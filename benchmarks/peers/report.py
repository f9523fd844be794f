"""The table of results, and the product's ratios against its targets."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import geometric_mean

from benchmarks.peers.measure import Result
from benchmarks.peers.rows import INSPECT, PRODUCT, ROWS

COLUMNS = "{:<12} {:<15} {:<11} {:>8} {:>8} {:>6} {:>7} {:>8} {:>8}"
HEADER = COLUMNS.format(
    "row", "tool", "settings", "seconds", "peak MB", "lost", "score", "429s", "bill"
)
TIMES_FASTER_TARGET = {3_000: 5, 30_000: 6}


def format_settings(result: Result) -> str:
    return f"tuned, {result.concurrency}" if result.concurrency else "defaults"


def format_row(result: Result) -> str:
    return COLUMNS.format(
        result.row,
        result.tool,
        format_settings(result),
        f"{result.seconds:.1f}",
        f"{result.peak_mb:.0f}",
        result.lost,
        "none" if result.score is None else f"{result.score:.1f}",
        f"{result.rate_limited:.1%}",
        f"${result.bill_usd:.2f}",
    )


def select_medians(results: list[Result]) -> list[Result]:
    """The middle run of each repeat. A peer is spared its wrong runs; the product is not."""
    repeats = defaultdict(list)
    for result in results:
        repeats[result.row, result.tool, result.concurrency].append(result)
    middles = []
    for (_, tool, _), runs in repeats.items():
        counted = [run for run in runs if run.is_right == (tool != PRODUCT)] or runs
        middles.append(sorted(counted, key=lambda run: run.seconds)[len(counted) // 2])
    return middles


def format_verdict(holds: bool, claim: str) -> str:
    return f"{'met   ' if holds else 'MISSED'} {claim}"


def find_fastest_correct_peer(results: list[Result], row: str) -> Result | None:
    peers = (r for r in results if r.row == row and r.tool != PRODUCT and r.is_right)
    return min(peers, key=lambda result: result.seconds, default=None)


def check_row_targets(ours: Result, peer: Result | None) -> Iterator[tuple[bool, str]]:
    if peer:
        ratio = ours.seconds / peer.seconds
        best = f"the best peer ({peer.tool}, {format_settings(peer)})"
        yield ratio <= 1, f"{ratio:.2f} times the time of {best}; at most 1"
    if ours.row in ("rationed", "throttled"):
        yield ours.rate_limited < 0.02, f"{ours.rate_limited:.1%} rate-limited; under 2%"
    if ours.row == "roomy":
        yield ours.bill_usd <= 2.40, f"a bill of ${ours.bill_usd:.2f}; at most $2.40"
        gap = abs((ours.reported_usd or 0) / ours.bill_usd - 1)
        yield gap <= 0.01, f"cost_usd is {gap:.2%} from the ledger; within 1%"


def check_size_targets(ours: Result, peer: Result | None) -> Iterator[tuple[bool, str]]:
    if peer and (target := TIMES_FASTER_TARGET.get(ours.cases)):
        ratio = peer.seconds / ours.seconds
        best = f"the fastest peer ({peer.tool}, {format_settings(peer)})"
        yield ratio >= target, f"{ratio:.1f} times faster than {best}; at least {target}"
    yield ours.peak_mb < 400, f"{ours.peak_mb:.0f} MB; under 400"
    if ours.cases == 10:
        yield round(ours.seconds) <= 4, f"{ours.seconds:.1f} s; about 4"


def format_ratios(results: list[Result]) -> Iterator[str]:
    """A run that lost cases or got the score wrong earns no ratio, whoever's it is."""
    speedups = []
    for ours in (result for result in results if result.tool == PRODUCT):
        yield format_verdict(ours.is_right, f"{ours.row}: no case lost, and the right score")
        if not ours.is_right:
            continue
        targets = check_row_targets if ours.row in ROWS else check_size_targets
        for holds, claim in targets(ours, find_fastest_correct_peer(results, ours.row)):
            yield format_verdict(holds, f"{ours.row}: {claim}")
        speedups += [
            r.seconds / ours.seconds
            for r in results
            if r.row == ours.row in ROWS and r.tool == INSPECT and not r.concurrency and r.is_right
        ]
    if speedups:
        mean = geometric_mean(speedups)
        over = f"geometric mean of {len(speedups)} of {len(ROWS)} rows"
        yield format_verdict(
            mean >= 3, f"{mean:.1f} times faster than Inspect's defaults ({over}); at least 3"
        )
