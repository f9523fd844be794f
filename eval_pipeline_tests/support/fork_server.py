"""Run `evals` in a forked process whose libraries are already imported.

Importing Dagster and the provider SDKs takes most of a short command's time. Each command still has
its own process, environment, working directory and standard streams.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["eval_pipeline_tests.support.preloaded_modules"])


def run_evals(arguments, working_directory, environment, timeout_s=300):
    """Return the `subprocess.CompletedProcess` of `evals` with `arguments`."""
    with tempfile.TemporaryDirectory() as directory:
        stdout, stderr = Path(directory, "stdout"), Path(directory, "stderr")
        process = CONTEXT.Process(
            target=run_main, args=(arguments, working_directory, environment, stdout, stderr)
        )
        process.start()
        try:
            process.join(timeout_s)
            if process.exitcode is None:
                raise subprocess.TimeoutExpired(arguments, timeout_s, stderr=stderr.read_text())
        finally:
            process.kill()
            process.join()
        return subprocess.CompletedProcess(
            arguments, process.exitcode, stdout.read_text(), stderr.read_text()
        )


@contextmanager
def run_evals_until_killed(arguments, working_directory, environment):
    """Run `evals` with `arguments` during the block, then kill it. Its output is discarded."""
    process = CONTEXT.Process(
        target=run_main, args=(arguments, working_directory, environment, os.devnull, os.devnull)
    )
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def run_main(arguments, working_directory, environment, stdout_path, stderr_path):
    from eval_pipeline.cli import main

    os.environ.clear()
    os.environ.update(environment)
    os.chdir(working_directory)
    tempfile.tempdir = None
    for descriptor, path in enumerate((os.devnull, stdout_path, stderr_path)):
        with open(path, "wb" if descriptor else "rb") as file:
            os.dup2(file.fileno(), descriptor)
    sys.argv = ["evals", *arguments]
    main()
