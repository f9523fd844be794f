"""Settings that come from the environment."""

import os
from dataclasses import dataclass, field
from pathlib import Path

STATE_DIRECTORY = ".evals"
_PRIVATE_PREFIXES = ("EVALS_", "SLACK_", "DAGSTER_")
_PRIVATE_NAMES = ("GITHUB_TOKEN",)


def _define_variable(name: str) -> str | None:
    return field(default_factory=lambda: read_variable(name))


# Not pydantic-settings: every command loads this module, and that import takes 30 ms.
@dataclass(frozen=True, slots=True)
class Settings:
    """The environment variables with fixed names. `Settings()` reads their current values."""

    database_url: str | None = _define_variable("EVALS_DATABASE_URL")
    repository: str | None = _define_variable("EVALS_REPOSITORY")
    broker_url: str | None = _define_variable("EVALS_BROKER_URL")
    ui_url: str | None = _define_variable("EVALS_UI_URL")
    heartbeat_url: str | None = _define_variable("EVALS_HEARTBEAT_URL")
    feeds_base_url: str | None = _define_variable("EVALS_FEEDS_BASE_URL")
    tick_seconds: str | None = _define_variable("EVALS_TICK_SECONDS")
    ci: str | None = _define_variable("CI")
    github_actor: str | None = _define_variable("GITHUB_ACTOR")
    github_step_summary: str | None = _define_variable("GITHUB_STEP_SUMMARY")
    dagster_is_dev_cli: str | None = _define_variable("DAGSTER_IS_DEV_CLI")


def read_variable(name: str | None) -> str | None:
    """Return the stripped value of the variable `name`, which a suite names; None if blank."""
    return os.environ.get(name or "", "").strip() or None


def has_variable_with_prefix(prefix: str) -> bool:
    """Return True if the name of any environment variable starts with `prefix`."""
    return any(name.startswith(prefix) for name in os.environ)


def get_database_url() -> str | None:
    """Return EVALS_DATABASE_URL, or None if the default SQLite store is used."""
    return Settings().database_url


def is_ci() -> bool:
    """Return True if the variable CI is set, other than to 0 or false."""
    return (Settings().ci or "").lower() not in ("", "0", "false")


def ensure_state_directory(root: Path) -> Path:
    """Return the state directory under `root`, creating it with a .gitignore if necessary."""
    directory = root / STATE_DIRECTORY
    if not (directory / ".gitignore").exists():
        directory.mkdir(exist_ok=True)
        (directory / ".gitignore").write_text("*\n")
    return directory


def build_application_environment() -> dict[str, str]:
    """Return the environment for users' targets and setup commands, without our credentials."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_PRIVATE_PREFIXES) and name not in _PRIVATE_NAMES
    }
