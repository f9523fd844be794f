"""Provides the Vega script that draws the app's charts.

vl-convert takes seconds to build it, and holds the interpreter lock meanwhile. So a subprocess
builds it, once for each version, and the user's cache directory keeps it.
"""

import os
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from threading import Lock

from eval_pipeline.errors import InvalidInputError
from eval_pipeline.suite.files import replace_atomically

_BUILD_SCRIPT = (
    "import sys, vl_convert as v; sys.stdout.buffer.write(v.javascript_bundle().encode())"
)
_LOCK = Lock()


def load_vega_bundle() -> bytes:
    """Return the script. Concurrent callers wait for one build."""
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    with _LOCK:
        return _read_or_build(cache_directory / "eval-pipeline")


@cache
def _read_or_build(directory: Path) -> bytes:
    path = directory / f"vega-{version('vl-convert-python')}.js"
    with suppress(OSError):
        return path.read_bytes()
    # Without -P, a file in the user's repository could shadow the library. In its own session, the
    # build prints no traceback on Ctrl-C.
    command = [sys.executable, "-P", "-c", _BUILD_SCRIPT]
    bundle = subprocess.run(command, capture_output=True, check=True, start_new_session=True).stdout
    # A container's home directory may be read-only.
    with suppress(InvalidInputError), replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(bundle)
    return bundle
