"""Identifies the git repository that a shared store belongs to.

A clone belongs to the store if it has one of the recorded commits or a recorded remote.
"""

import os
import re
from pathlib import Path

from pydantic import BaseModel

from eval_pipeline.git import Repository, run_git

_NETWORK_URL = re.compile(
    r"(\w[\w+]*://([^/]*@)?(?P<host>[^/:]+)(:\d*)?/|([^/]*@)?(?P<scp_host>[^/:]+):(?!//))"
    r"(?P<path>.+)"
)


class RepositoryIdentity(BaseModel):
    """The commits and normalized remotes that identify a repository."""

    commits: list[str]
    remotes: list[str] = []
    # False if every commit was recorded by a shallow clone.
    has_root: bool = False


def compute_identity(root: Path) -> RepositoryIdentity:
    """Return the identity of the repository at `root`, which must have a commit."""
    # In a shallow clone this is the oldest commit that it has.
    options = ("--first-parent", "--max-parents=0", "HEAD", "--")
    commits = run_git(root, "rev-list", *options).stdout.decode().split()
    remote = _get_remote(Repository(root))
    return RepositoryIdentity(
        commits=commits, remotes=[remote] if remote else [], has_root=not is_shallow(root)
    )


def matches_repository(identity: RepositoryIdentity, root: Path) -> bool:
    """Return True if `root` is a clone of `identity`. This may deepen a shallow clone."""
    repository = Repository(root)
    remote = _get_remote(repository)
    if (
        not identity.commits
        or remote in identity.remotes
        or _has_any_commit(root, identity.commits)
    ):
        return True
    if not is_shallow(root):
        return False
    # An SSH alias or a mirror changes the host, but not the owner and name.
    if remote and remote.split("/")[-2:] in [other.split("/")[-2:] for other in identity.remotes]:
        return True
    repository.list_first_parents(
        "HEAD"
    )  # Fetches the missing history, if the remote is reachable.
    return _has_any_commit(root, identity.commits)


def extend_identity(identity: RepositoryIdentity, root: Path) -> RepositoryIdentity:
    """Return `identity` with any root commit or remote that its clone at `root` adds."""
    remote = _get_remote(Repository(root))
    lacks_root = not is_shallow(root) and not (
        identity.has_root and _has_any_commit(root, identity.commits)
    )
    if not lacks_root and (not remote or remote in identity.remotes):
        return identity
    current = compute_identity(root)
    return RepositoryIdentity(
        commits=list(dict.fromkeys(identity.commits + current.commits)),
        remotes=list(dict.fromkeys(identity.remotes + current.remotes)),
        has_root=identity.has_root or current.has_root,
    )


def format_mismatch(
    identity: RepositoryIdentity, root: Path, store_name: str, *, is_sqlite: bool
) -> str:
    """Return the error for opening the store of `identity` from another repository, `root`."""
    schema = re.sub(r"[^a-z0-9]+", "_", f"evals_{root.name.lower()}")[:50]
    remedy = (
        "set EVALS_DATABASE_URL to another file"
        if is_sqlite
        else f"add the query parameter schema to EVALS_DATABASE_URL, as in ?schema={schema}"
    )
    remote = f"{identity.remotes[0]}, " if identity.remotes else ""
    shallow_advice = "If this is a shallow clone of it, run: git fetch --unshallow\n"
    return (
        f"the store at {store_name} belongs to another repository "
        f"({remote}with commit {identity.commits[0][:7]}).\n"
        f"To give {root} a store of its own, {remedy}\n"
        f"{shallow_advice if is_shallow(root) else ''}"
        "If it is the same repository with a rewritten history, run: evals migrate --rebind"
    )


def is_shallow(root: Path) -> bool:
    """Return True if the repository at `root` is a shallow clone."""
    return run_git(root, "rev-parse", "--is-shallow-repository").stdout.strip() == b"true"


def _get_remote(repository: Repository) -> str | None:
    """Return the default remote as HOST/PATH or a path, with no credentials, scheme or port."""
    if not (name := repository.get_default_remote()):
        return None
    url = os.fsdecode(run_git(repository.root, "remote", "get-url", "--", name).stdout).strip()
    if match := _NETWORK_URL.fullmatch(url):
        path = match["path"].partition("?")[0].strip("/")
        location = f"{match['host'] or match['scp_host']}/{path}".lower()
    else:
        location = str((repository.root / url.removeprefix("file://")).resolve())
    return location.removesuffix(".git").rstrip("/")


def _has_any_commit(root: Path, commits: list[str]) -> bool:
    request = "".join(f"{sha}\n" for sha in commits).encode()
    types = run_git(root, "cat-file", "--batch-check=%(objecttype)", stdin=request).stdout
    return b"commit" in types.splitlines()
