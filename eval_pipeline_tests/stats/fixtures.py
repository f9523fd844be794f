"""Builders of pass counts for the statistics tests."""

from eval_pipeline.stats.pass_counts import PassCount


def build_pass_counts(cases=400, failing=(), draws=1):
    failing = set(failing)
    return {f"c{i}": PassCount(0 if i in failing else draws, draws) for i in range(cases)}


def build_segments(cases, size):
    return {f"c{i}": f"s{i // size}" for i in range(cases)}


class FakeSystem:
    """A deterministic system that records what it is asked to draw."""

    def __init__(self, failing=()):
        self.failing = {f"c{i}" for i in failing}
        self.calls = []

    def __call__(self, requested):
        self.calls.append(dict(requested))
        return {
            case: PassCount(0 if case in self.failing else n, n) for case, n in requested.items()
        }
