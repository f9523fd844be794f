"""Registers the `eval` marker, so that `-m eval` and `-m "not eval"` choose what is paid for."""

import pytest


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "eval: scores a suite, which may call models and cost money")
