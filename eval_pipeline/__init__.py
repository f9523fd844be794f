"""Continuous evaluation for LLM applications. The names below load when they are first used."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from eval_pipeline.api import (
        assert_gates,
        check_gate,
        compare,
        experiment,
        history,
        results,
        run,
    )

__all__ = ["assert_gates", "check_gate", "compare", "experiment", "history", "results", "run"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from eval_pipeline import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
