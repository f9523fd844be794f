"""Long-running commands as the tests' own child processes."""

import os
import signal
import subprocess
import time
from contextlib import suppress

import httpx
import psutil

from eval_pipeline_tests.support.postgres import find_free_port
from eval_pipeline_tests.support.project import EVALS

# Chromium arguments that restrict it to loopback.
BROWSER_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-pings",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def wait_until(condition, timeout_s=240, check=lambda: None):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        check()
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_s} s"
        time.sleep(0.2)
    return value


class Service:
    def __init__(self, command, directory, log):
        self.log = log
        with log.open("a") as file:
            self.process = subprocess.Popen(
                command,
                cwd=directory,
                env=os.environ | {"EVALS_TICK_SECONDS": "1"},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )
        self._descendants = {psutil.Process(self.process.pid)}

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self.kill()
        if failure:
            print(self.log.read_text()[-6000:])

    def list_processes(self):
        """Return the tracked descendants that are still running."""
        processes = set()
        for process in self._descendants:
            with suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE:
                    processes |= {process, *process.children(recursive=True)}
        self._descendants = processes
        return processes

    def kill(self):
        while processes := self.list_processes():
            for process in processes:
                with suppress(psutil.Error):
                    process.kill()
        self.process.wait()

    def stop(self, signal_number=signal.SIGTERM):
        self.list_processes()
        self.process.send_signal(signal_number)
        return self.process.wait(120)

    def wait_until(self, condition):
        def assert_running():
            assert self.process.poll() is None

        return wait_until(condition, check=assert_running)


class DagsterServer(Service):
    def __init__(self, directory, log, command=(*EVALS, "serve")):
        port = find_free_port()
        self.url = f"http://127.0.0.1:{port}"
        super().__init__([*command, "--port", str(port)], directory, log)

    def run_query(self, query, **variables):
        """Return the result of the GraphQL `query`, or None until the UI responds."""
        with suppress(httpx.TransportError):
            body = {"query": query, "variables": variables}
            reply = httpx.post(f"{self.url}/graphql", json=body, timeout=60).json()
            assert "errors" not in reply, reply
            return next(iter(reply["data"].values()))
        return None

    def list_definitions(self, kind, fields="name"):
        """Return `fields` of each definition of `kind`: sensors or schedules."""
        nodes = "... on RepositoryConnection { nodes { " + kind + " { " + fields + " } } }"
        found = self.run_query("{ repositoriesOrError { " + nodes + " } }")
        return [each for node in (found or {}).get("nodes", []) for each in node[kind]]

    def list_tick_times(self, sensor):
        """The start times of its finished ticks."""
        fields = "name sensorState { ticks(statuses: [SKIPPED, SUCCESS]) { timestamp } }"
        states = (
            each for each in self.list_definitions("sensors", fields) if each["name"] == sensor
        )
        return [tick["timestamp"] for each in states for tick in each["sensorState"]["ticks"]]
