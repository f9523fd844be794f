"""Appends the files that a Python process uses to the trace that `code_origin` reads.

Every Python process of an application imports this through PYTHONPATH, so it may use only Python
3.9 and the standard library.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

TRACE_PATH = os.environ.get("EVAL_PIPELINE_TRACE", "")
HOOK_DIRECTORY = os.path.dirname(__file__)
IGNORED_PREFIXES = (HOOK_DIRECTORY, "/proc/", "/dev/")
STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"
IGNORED_ERRORS = (OSError, ValueError, TypeError, AttributeError)
recorded: set[str] = set()


def write_record(kind: str, value: str) -> None:
    """Append `kind` and `value` to the trace, once per process."""
    record = f"{kind} {value}\0"
    if record not in recorded:
        recorded.add(record)
        descriptor = os.open(TRACE_PATH, os.O_WRONLY | os.O_APPEND)
        try:
            os.write(descriptor, os.fsencode(record))
        finally:
            os.close(descriptor)


def record_path(kind: str, path: Any) -> None:
    """Record `path` as `kind`, "code" or "data", unless it is irrelevant to the code's origin."""
    if isinstance(path, (str, bytes, os.PathLike)):
        name = os.path.abspath(os.fsdecode(path))
        is_installed = "/site-packages/" in name or "/dist-packages/" in name
        is_standard = name.startswith(STANDARD_LIBRARY) and not is_installed
        is_skipped = is_standard or (is_installed and kind != "code") or "/__pycache__/" in name
        if not is_skipped and not name.startswith(IGNORED_PREFIXES):
            write_record(kind, name)


def record_event(event: str, arguments: tuple[Any, ...]) -> None:
    """Record the path or command in the `arguments` of the audit `event`."""
    try:
        if event == "open":
            if arguments[2] & os.O_ACCMODE != os.O_WRONLY:
                record_path("data", arguments[0])
        elif event == "exec":
            if not arguments[0].co_filename.startswith("<"):
                record_path("code", arguments[0].co_filename)
        elif event == "import":
            record_path("code", arguments[1])
        elif event in ("sqlite3.connect", "os.listdir", "os.scandir"):
            record_path("data", arguments[0])
        elif event == "os.system":
            write_record("command", os.fsdecode(arguments[0]))
        elif event in ("subprocess.Popen", "os.exec"):
            environment = arguments[-1]
            is_traced = environment is None or HOOK_DIRECTORY in environment.get("PYTHONPATH", "")
            words = [os.fsdecode(word) for word in arguments[1]]
            write_record("command", " ".join(words if is_traced else ["env -i", *words]))
    except IGNORED_ERRORS:
        pass  # An exception in an audit hook would abort the application's own operation.


class TracedStat:
    """Replaces os.stat, which raises no audit event, to record the paths that do not exist."""

    def __init__(self) -> None:
        self._stat = os.stat

    def __call__(self, path: Any, **options: Any) -> os.stat_result:
        try:
            return self._stat(path, **options)
        except FileNotFoundError:
            record_event("open", (path, "r", os.O_RDONLY))
            raise


def install_hooks() -> None:
    """Install the audit hook and the os.stat wrapper."""
    traced_stat: Any = TracedStat()
    for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if os.stat in functions:
            functions.add(traced_stat)
    os.stat = traced_stat
    sys.addaudithook(record_event)


def import_shadowed_module() -> None:
    """Run the environment's own sitecustomize, which this module hides."""
    sys.path[:] = [path for path in sys.path if path != HOOK_DIRECTORY]
    this_module = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this_module)


if __name__ == "sitecustomize":
    install_hooks()
    import_shadowed_module()
