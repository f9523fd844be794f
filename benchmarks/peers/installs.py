"""Each peer in an environment of its own, installed once into a cache directory."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.peers.rows import INSPECT, PROMPTFOO, PYDANTIC_EVALS

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "eval-pipeline-peers"
TREC_EVAL = "trec-eval"
PACKAGES = {
    TREC_EVAL: ["pytrec_eval-terrier==0.5.11"],
    INSPECT: ["inspect-ai==0.3.299", "openai", "anthropic"],
    PYDANTIC_EVALS: ["pydantic-evals==2.85.0", "pydantic-ai-slim[openai,anthropic,retries]"],
    PROMPTFOO: ["promptfoo@0.126.0"],
}
MIN_NODE_VERSION = 26


def call(*command: str | Path, **options) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr, **options)


def get_python_path(peer: str) -> Path:
    return CACHE / peer / "bin/python"


def find_node() -> Path:
    found = shutil.which("node")
    version = subprocess.check_output([found, "--version"], text=True) if found else "v0"
    if int(version.lstrip("v").split(".")[0]) < MIN_NODE_VERSION:
        sys.exit(f"promptfoo is timed on Node.js {MIN_NODE_VERSION} or later: put it on PATH")
    return Path(found)


def install(peer: str) -> None:
    directory, packages = CACHE / peer, PACKAGES[peer]
    receipt = directory / "installed.txt"
    if receipt.exists() and receipt.read_text() == " ".join(packages):
        return
    print(f"Installing {peer} into {directory}", file=sys.stderr)
    if peer == PROMPTFOO:
        env = os.environ | {"PATH": f"{find_node().parent}{os.pathsep}{os.environ['PATH']}"}
        flags = ["--no-audit", "--no-fund", "--ignore-scripts", "--prefix", directory]
        call("npm", "install", *flags, *packages, env=env)
    elif shutil.which("uv"):
        call("uv", "venv", "-q", "--allow-existing", "--python", sys.executable, directory)
        # Compiled now, as pip would, or the peer's first timed run would pay for it.
        call(
            "uv",
            "pip",
            "install",
            "-q",
            "--compile-bytecode",
            "-p",
            get_python_path(peer),
            *packages,
        )
    else:
        call(sys.executable, "-m", "venv", directory)
        call(get_python_path(peer), "-m", "pip", "install", "-q", *packages)
    receipt.write_text(" ".join(packages))
