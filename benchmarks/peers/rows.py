"""The providers and sizes that the tools are timed on, and each peer's hand-tuned concurrency."""

from dataclasses import dataclass, field

PRODUCT, INSPECT, PYDANTIC_EVALS, PROMPTFOO = "evals", "inspect", "pydantic-evals", "promptfoo"
PEERS = (INSPECT, PYDANTIC_EVALS, PROMPTFOO)
CASES = 400
SIZES = (10, 3_000, 30_000)


@dataclass(frozen=True)
class Row:
    name: str
    flags: str
    concurrency: dict[str, int] = field(default_factory=dict)
    cases: int = CASES


def build_tuning(inspect: int, pydantic_evals: int, promptfoo: int) -> dict[str, int]:
    return {INSPECT: inspect, PYDANTIC_EVALS: pydantic_evals, PROMPTFOO: promptfoo}


# Where no limit binds, every case is in flight at once. The rationed judge's bucket holds about 170
# uncached prompts. The throttled one takes 16.7 requests a second: about 45 cases in flight, or 26
# connections to it, keep it just full. Try other values with --concurrency.
ROWS = {
    row.name: row
    for row in (
        Row(
            "roomy",
            "--gen-rpm 5000 --gen-tpm 4e6 --judge-rpm 4000 --judge-itpm 2e6",
            build_tuning(400, 400, 400),
        ),
        Row(
            "rationed",
            "--gen-rpm 5000 --gen-tpm 2e6 --judge-rpm 1000 --judge-itpm 450000",
            build_tuning(170, 170, 400),
        ),
        Row("throttled", "--gen-rpm 5000 --judge-rpm 1000 --burst-s 1", build_tuning(26, 50, 45)),
        Row("faulty", "--fault-rate 0.15", build_tuning(150, 400, 400)),
    )
}


def build_zero_latency_row(cases: int) -> Row:
    """Only the tool's own work takes time here."""
    return Row(
        f"{cases} cases", "--gen-latency 0 --judge-latency 0", build_tuning(20, 50, 200), cases
    )
