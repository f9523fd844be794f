import pytest

from eval_pipeline.engine import attempt, batching
from eval_pipeline.providers import retries


@pytest.fixture(autouse=True)
def shorten_delays(monkeypatch):
    """Shorten the engine's retry and polling delays, for runs in the test's own process."""
    monkeypatch.setattr(retries, "_FIRST_BACKOFF_S", 0.001)
    monkeypatch.setattr(attempt, "_MIN_BATCH_POLL_S", 0.02)
    monkeypatch.setattr(batching, "_LISTING_DELAY_S", 0.02)
