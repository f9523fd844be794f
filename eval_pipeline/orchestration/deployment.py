"""The processes of `evals serve` and `evals worker`, and their Dagster instance's settings."""

import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from uuid import uuid4

import psutil
import yaml
from filelock import FileLock, Timeout

from eval_pipeline.answer import Json
from eval_pipeline.errors import CouldNotMeasure, InvalidInputError
from eval_pipeline.orchestration.assets import MAX_RUN_DURATION_S
from eval_pipeline.orchestration.automation import validate_cron
from eval_pipeline.orchestration.instance import (
    LOCATION_NAME,
    build_storage_settings,
    ensure_dagster_home,
    open_instance_for_command,
)
from eval_pipeline.orchestration.resources import REPOSITORY_VARIABLE
from eval_pipeline.redaction import Redactor
from eval_pipeline.scheduling.liveness import record_daemon_heartbeat
from eval_pipeline.scheduling.suite_discovery import discover_suites
from eval_pipeline.services.workspace import Workspace
from eval_pipeline.settings import Settings
from eval_pipeline.store.database import Store
from eval_pipeline.suite.row_reader import read_document
from eval_pipeline.web.access import create_listener, describe_login, format_url, read_token

_BROKER_VARIABLE = "EVALS_BROKER_URL"
_TICK_RETENTION_DAYS = {"skipped": 2, "failure": 30, "success": 90}
# A run may wait this long for a free worker before it is launched again.
_START_TIMEOUT_S = 3600
_WILDCARD_HOSTS = ("0.0.0.0", "::")
_STOP_TIMEOUT_S = 20
_STDERR_FD = 2


def serve(
    workspace: Workspace,
    host: str,
    port: int,
    settings_file: Path | None,
    log: Callable[[str], None],
) -> None:
    """Run the web app and Dagster's UI on `host` and `port`, and the daemon, until a signal.

    `settings_file` adds sections to dagster.yaml. Raises CouldNotMeasure if Dagster exits first.
    """
    token = read_token(host)
    repository, store, stop = workspace.repository, workspace.store, threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if (
            signal_number != signal.SIGHUP or signal.getsignal(signal_number) != signal.SIG_IGN
        ):  # nohup
            signal.signal(signal_number, lambda *_: stop.set())
    lock = FileLock(ensure_dagster_home(repository.root) / "serve.lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InvalidInputError(f"evals serve is already running for {repository.root}") from None
    create_listener(host, port).close()
    home = _prepare_home(repository.root, store, "serve", settings_file)
    url = format_url(host, port)
    public_host = socket.gethostname() if host in _WILDCARD_HOSTS else host
    os.environ.setdefault("EVALS_UI_URL", format_url(public_host, port))
    for suite in map(validate_cron, discover_suites(repository, fetch=True)):
        log(f"{suite.name}: {suite.problem or suite.status_message}")
    from eval_pipeline.orchestration.dagster_services import run_services

    ready_message = f"The UI is at {url}, {describe_login(token)}. Ctrl-C stops it."
    services = partial(run_services, repository, host, port, stop, log, ready_message)
    # Outside the repository, whose modules must not shadow the pipeline's in the code server.
    with chdir(home), _redact_stderr(stop):
        _supervise(threading.Thread(target=services, daemon=True), stop)
    if not stop.is_set():
        raise CouldNotMeasure("Dagster exited unexpectedly; its messages are above")
    for suite in discover_suites(repository):
        record_daemon_heartbeat(store, suite.name, datetime.now(UTC), running=False)


def run_celery_worker(workspace: Workspace, slots: int) -> None:
    """Execute runs from the broker, `slots` at a time, until a signal arrives."""
    root, store = workspace.root, workspace.store
    if not (broker := Settings().broker_url):
        raise InvalidInputError(f"set {_BROKER_VARIABLE} to the Redis that evals serve uses")
    # Outside the repository, whose modules must not shadow the pipeline's.
    os.chdir(_prepare_home(root, store, "worker"))
    store.close()
    from dagster_celery.app import app

    # A busy worker reserves nothing, and each run has a fresh process.
    app.conf.update(
        broker_url=broker,
        result_backend=broker,
        task_acks_late=False,
        worker_disable_prefetch=True,
        worker_prefetch_multiplier=1,
        worker_max_tasks_per_child=1,
    )
    name = f"evals-{uuid4().hex[:6]}@%h"
    app.worker_main(["worker", f"--concurrency={slots}", f"--hostname={name}", "--loglevel=info"])


def _build_instance_settings(root: Path, store: Store) -> Json:
    """Secrets appear only as the names of variables."""
    settings: Json = {
        "telemetry": {"enabled": False},
        # Dagster's newsletter dialog would cover the first page.
        "nux": {"enabled": False},
        "storage": {"sqlite": {"base_dir": str(ensure_dagster_home(root))}},
        "concurrency": {"runs": {"max_concurrent_runs": 20}},
        "run_monitoring": {"enabled": True, "max_runtime_seconds": MAX_RUN_DURATION_S},
        # A slow feed must not delay the merge sensor.
        "sensors": {"use_threads": True, "num_workers": 6},
        "schedules": {"use_threads": True, "num_workers": 2},
        "retention": {"sensor": {"purge_after_days": _TICK_RETENTION_DAYS}},
    }
    if Settings().broker_url:
        _require_celery(store)
        broker = {"env": _BROKER_VARIABLE}
        config = {"broker": broker, "backend": broker, "default_queue": "dagster"}
        launcher = {"module": "dagster_celery.launcher", "class": "CeleryRunLauncher"}
        settings["run_launcher"] = launcher | {"config": config}
        settings["run_monitoring"]["start_timeout_seconds"] = _START_TIMEOUT_S
    return settings | build_storage_settings(store)


def _prepare_home(root: Path, store: Store, role: str, settings_file: Path | None = None) -> Path:
    """Write the DAGSTER_HOME of `role`, and export it to this process's environment."""
    settings = _build_instance_settings(root, store)
    if settings_file:
        if not isinstance(extra_settings := read_document(settings_file).value, dict):
            raise InvalidInputError(
                f"{settings_file} must hold sections of a dagster.yaml, such as run_launcher"
            )
        settings |= extra_settings
    open_instance_for_command(root, store).dispose()
    # Not the command line's directory, whose runs must not pick up these settings.
    home = ensure_dagster_home(root) / role
    home.mkdir(exist_ok=True)
    (home / "dagster.yaml").write_text(yaml.safe_dump(settings))
    module = {"module_name": "eval_pipeline.definitions", "location_name": LOCATION_NAME}
    (home / "workspace.yaml").write_text(yaml.safe_dump({"load_from": [{"python_module": module}]}))
    os.environ.update({"DAGSTER_HOME": str(home), REPOSITORY_VARIABLE: str(root)})
    return home


def _require_celery(store: Store) -> None:
    if store.is_sqlite:
        raise InvalidInputError(
            f"with {_BROKER_VARIABLE}, workers share the store: set EVALS_DATABASE_URL to Postgres"
        )
    if not (Settings().broker_url or "").startswith(("redis://", "rediss://")):
        raise InvalidInputError(
            f"{_BROKER_VARIABLE} must be redis://HOST:PORT/NUMBER, or rediss:// for TLS"
        )
    if not find_spec("dagster_celery"):
        raise InvalidInputError("workers need the celery extra: install eval-pipeline[celery]")


@contextmanager
def _redact_stderr(stop: threading.Event) -> Iterator[None]:
    """Redact what this process and its descendants write to stderr, and drop it after `stop`.

    After `stop`, Dagster prints only the stack traces of the runs that it interrupts.
    """

    def forward_lines() -> None:
        redactor = Redactor()
        with open(read_fd, "rb") as lines:
            for line in lines:
                # The pipe must be drained even if the terminal is closed, or Dagster would block.
                with suppress(OSError):
                    if not stop.is_set():
                        text = redactor.redact_error(line.decode(errors="replace"))
                        os.write(original_fd, text.encode(errors="replace"))

    original_fd, (read_fd, write_fd) = os.dup(_STDERR_FD), os.pipe()
    os.dup2(write_fd, _STDERR_FD)
    os.close(write_fd)
    forwarder = threading.Thread(target=forward_lines, daemon=True)
    forwarder.start()
    try:
        yield
    finally:
        os.dup2(original_fd, _STDERR_FD)
        forwarder.join(timeout=1)


def _supervise(services: threading.Thread, stop: threading.Event) -> None:
    """Run `services` until `stop` or their failure, then end every descendant process.

    Dagster lets runs outlive it. They are interrupted here, and resume at the next start.
    """
    descendants: set[psutil.Process] = set()
    services.start()
    deadline = math.inf
    while services.is_alive() and time.monotonic() < deadline:
        # Each is tracked once seen, since it may outlive its parent.
        descendants = _find_live_processes(descendants)
        services.join(timeout=1)
        if stop.is_set():
            deadline = min(deadline, time.monotonic() + _STOP_TIMEOUT_S)
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        for process in (descendants := _find_live_processes(descendants)):
            with suppress(psutil.Error):
                process.send_signal(signal_number)
        deadline = time.monotonic() + _STOP_TIMEOUT_S / 2
        while (descendants := _find_live_processes(descendants)) and time.monotonic() < deadline:
            time.sleep(0.2)


def _find_live_processes(tracked: set[psutil.Process]) -> set[psutil.Process]:
    """Return those of this process's descendants, `tracked` and theirs that still run."""
    processes = set(psutil.Process().children(recursive=True))
    for orphan in tracked - processes:
        with suppress(psutil.Error):
            processes |= {orphan, *orphan.children(recursive=True)}
    live_processes = set()
    for process in processes:
        with suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                live_processes.add(process)
    return live_processes
