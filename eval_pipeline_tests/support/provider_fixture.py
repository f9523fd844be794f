from collections.abc import Iterator

import pytest

from eval_pipeline_tests.support.provider import FakeProvider


@pytest.fixture
def provider(monkeypatch: pytest.MonkeyPatch) -> Iterator[FakeProvider]:
    """A running fake provider. Both SDKs point at it, in this process and in its children."""
    with FakeProvider() as fake_provider:
        for name, value in fake_provider.env.items():
            monkeypatch.setenv(name, value)
        yield fake_provider
