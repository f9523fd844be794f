"""The suite's lock file, which keeps the instrument constant within one version."""

from collections import Counter
from pathlib import Path

import yaml
from pydantic import ValidationError

from eval_pipeline.config_section import ConfigSection
from eval_pipeline.errors import InvalidInputError
from eval_pipeline.suite.files import replace_atomically
from eval_pipeline.suite.instrument import list_changed_parts, strip_revisions
from eval_pipeline.suite.lanes import MERGE_LANE, WEEKLY_LANE, Lane
from eval_pipeline.suite.loading import Suite
from eval_pipeline.suite.row_reader import read_document

_HEADER_COMMENT = (
    "# Written by `evals freeze`. To change the instrument, raise the suite's version.\n"
)


class FrozenSet(ConfigSection):
    """The instrument and case counts of one dataset when it was frozen."""

    fingerprint: str
    parts: dict[str, str]
    cases: int
    segments: dict[str, int]


class Lock(ConfigSection):
    """The content of a lock file."""

    version: int
    frozen: FrozenSet
    large: FrozenSet | None = None


def get_lock_path(suite: Suite) -> Path:
    """Return the path of the lock file of `suite`."""
    return suite.path.with_suffix(".lock")


def read_lock(suite: Suite) -> Lock | None:
    """Return the lock of `suite`, or None. Raises InvalidInputError if it is damaged."""
    path = get_lock_path(suite)
    if not path.exists():
        return None
    try:
        return Lock.model_validate(read_document(path).value)
    except ValidationError, InvalidInputError:
        raise InvalidInputError(
            f"{path} is damaged. Restore it from git, or delete it and run: "
            f"evals freeze {suite.relative_path}"
        ) from None


def freeze_suite(suite: Suite) -> Path:
    """Write the lock file of `suite`, and return its path. Raises as `check_lock` does."""
    check_lock(suite)
    lock = Lock(
        version=suite.spec.version,
        frozen=_describe_set(suite, MERGE_LANE),
        large=_describe_large_set(suite),
    )
    text = yaml.safe_dump(lock.dump_non_defaults(), sort_keys=False, allow_unicode=True)
    path = get_lock_path(suite)
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(_HEADER_COMMENT + text, encoding="utf-8")
    return path


def check_lock(suite: Suite, lane: Lane | None = None) -> None:
    """Raise InvalidInputError if the instrument of `suite` changed without a new version.

    With `lane`, only the datasets that it needs are compared.
    """
    if lane is not None and not lane.needs_lock:
        return
    lock = read_lock(suite)
    if lock is None or suite.spec.version > lock.version:
        return
    changes = _list_changes(suite, MERGE_LANE, lock.frozen, _describe_set(suite, MERGE_LANE))
    if lane is None or lane.large_set:
        changes += _list_changes(suite, WEEKLY_LANE, lock.large, _describe_large_set(suite))
    if changes:
        raise InvalidInputError(
            f"{suite.relative_path} was frozen at version {lock.version}, and "
            f"{', '.join(dict.fromkeys(changes))} changed since. Undo the edit, or set "
            f"`version: {lock.version + 1}` and run: evals freeze {suite.relative_path}"
        )


def _list_changes(
    suite: Suite, lane: Lane, old: FrozenSet | None, new: FrozenSet | None
) -> list[str]:
    if old is None or new is None:
        return [] if old is new else ["large_dataset"]
    if old.fingerprint == new.fingerprint:
        return []
    legacy = suite.load_legacy_instrument(lane)
    if legacy and old.fingerprint == legacy.lock_fingerprint:
        return []
    return list_changed_parts(old.parts, new.parts) or ["the instrument"]


def _describe_large_set(suite: Suite) -> FrozenSet | None:
    return _describe_set(suite, WEEKLY_LANE) if suite.spec.large_dataset else None


def _describe_set(suite: Suite, lane: Lane) -> FrozenSet:
    instrument, refs = suite.get_instrument(lane), suite.get_dataset(lane).refs
    return FrozenSet(
        fingerprint=instrument.lock_fingerprint,
        parts=strip_revisions(instrument.parts),
        cases=len(refs),
        segments=dict(sorted(Counter(ref.segment for ref in refs).items())),
    )
