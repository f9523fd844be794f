"""Dagster's daemon and webserver as threads of `evals serve`, with one code server for both.

`dagster dev` would start five processes for this, and each would import Dagster.
"""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import count

import dagster as dg
import uvicorn
from dagster._core.remote_origin import ManagedGrpcPythonEnvCodeLocationOrigin
from dagster._core.remote_representation.grpc_server_registry import (
    GrpcServerRegistry,
    ServerRegistryEntry,
)
from dagster._core.workspace.context import WorkspaceProcessContext
from dagster._core.workspace.load_target import WorkspaceFileTarget
from dagster._daemon.controller import (
    DagsterDaemonController,
    create_daemon_grpc_server_registry,
    create_daemons_from_instance,
)
from dagster._utils.log import configure_loggers
from dagster_webserver import cli as webserver_defaults

from eval_pipeline.errors import EvalsError
from eval_pipeline.git import Repository
from eval_pipeline.orchestration.automation import filter_schedulable
from eval_pipeline.orchestration.instance import LOCATION_NAME
from eval_pipeline.orchestration.webserver import create_guarded_app
from eval_pipeline.scheduling.queue import get_tick_interval
from eval_pipeline.scheduling.suite_discovery import discover_suites

_LOG_LEVEL = "warning"
# An open tab's WebSocket would otherwise delay the shutdown indefinitely.
_CONNECTION_CLOSE_TIMEOUT_S = 3


def run_services(
    repository: Repository,
    host: str,
    port: int,
    stop: threading.Event,
    log: Callable[[str], None],
    ready_message: str,
) -> None:
    """Serve `repository` on `host` and `port` until `stop`, or until a service fails.

    The working directory must be DAGSTER_HOME. `log` gets `ready_message` once the UI responds.
    """
    configure_loggers(formatter="colored", log_level=_LOG_LEVEL.upper())
    with ExitStack() as stack:
        code_server = _CodeServer(repository, stack)
        app = create_guarded_app(code_server.ui_context, repository.root, host, port)
        server = uvicorn.Server(
            uvicorn.Config(
                app,
                host,
                port,
                log_level=_LOG_LEVEL,
                timeout_graceful_shutdown=_CONNECTION_CLOSE_TIMEOUT_S,
            )
        )
        webserver = threading.Thread(target=server.run, daemon=True)
        webserver.start()
        stack.callback(webserver.join)
        stack.callback(setattr, server, "should_exit", True)
        context = code_server.daemon_context
        daemons = list(map(stack.enter_context, create_daemons_from_instance(context.instance)))
        controller = stack.enter_context(DagsterDaemonController(context, daemons))
        while webserver.is_alive() and not server.started:
            webserver.join(timeout=0.05)
        if server.started:
            log(ready_message)
        for seconds in count(1):
            if stop.wait(1) or not webserver.is_alive():
                return
            controller.check_daemon_threads()
            if seconds % get_tick_interval().seconds == 0:
                with suppress(EvalsError):
                    code_server.reload_if_outdated(log)
            code_server.update_daemon_context()


class _CodeServer:
    """The process that loads the definitions of `repository`. `stack` closes its clients."""

    def __init__(self, repository: Repository, stack: ExitStack) -> None:
        self._repository = repository
        self._schedules = self._read_schedules()
        # The UI's statement timeout and connection pool must not apply to the daemon.
        ui_instance, daemon_instance = (
            stack.enter_context(dg.DagsterInstance.get()) for _ in range(2)
        )
        ui_instance.optimize_for_webserver(
            webserver_defaults.DEFAULT_DB_STATEMENT_TIMEOUT,
            webserver_defaults.DEFAULT_POOL_RECYCLE,
            webserver_defaults.DEFAULT_POOL_MAX_OVERFLOW,
        )
        self._registry: GrpcServerRegistry = stack.enter_context(
            # A replaced process would warn that it gets no heartbeat.
            create_daemon_grpc_server_registry(daemon_instance, "error")
        )
        target = WorkspaceFileTarget(paths=[os.path.abspath("workspace.yaml")])
        self.ui_context, self.daemon_context = (
            stack.enter_context(
                WorkspaceProcessContext(
                    instance, target, dg.__version__, grpc_server_registry=self._registry
                )
            )
            for instance in (ui_instance, daemon_instance)
        )
        self._daemon_workspace = self.ui_context.get_current_workspace()

    def reload_if_outdated(self, log: Callable[[str], None]) -> None:
        """Replace the process if it has ended or a schedule has changed, and tell `log`.

        A replaced process exits once its runs have ended.
        """
        location = self.ui_context.get_current_workspace().code_location_entries[LOCATION_NAME]
        assert isinstance(location.origin, ManagedGrpcPythonEnvCodeLocationOrigin)
        entry = self._registry.get_grpc_server_entry(location.origin)
        if (
            not isinstance(entry, ServerRegistryEntry)
            or entry.process.server_process.poll() is not None
        ):
            self.ui_context.reload_workspace()
            log("Dagster's code server had stopped, and was started again.")
        elif (schedules := self._read_schedules()) != self._schedules:
            self.ui_context.reload_workspace()
            self._schedules = schedules
            log("The suites' schedules changed, and were loaded again.")
        elif location.load_error or self.daemon_context.has_code_location_error(LOCATION_NAME):
            # The request for the definitions may have timed out.
            self.ui_context.refresh_workspace()

    def update_daemon_context(self) -> None:
        """Give the daemon the definitions that the UI has, which its Reload button also changes."""
        if (workspace := self.ui_context.get_current_workspace()) is not self._daemon_workspace:
            self._daemon_workspace = workspace
            self.daemon_context.refresh_workspace()

    def _read_schedules(self) -> dict[str, object]:
        suites = filter_schedulable(discover_suites(self._repository))
        return {suite.name: suite.watch.schedules for suite in suites}
