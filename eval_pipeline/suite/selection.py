"""Selects the cases that a lane runs."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from eval_pipeline.conversions import as_text
from eval_pipeline.errors import InvalidInputError
from eval_pipeline.suite.dataset import CaseRef
from eval_pipeline.suite.lanes import Lane
from eval_pipeline.suite.loading import Suite
from eval_pipeline.suite.row_reader import read_document

TRIPWIRE_FILE = "tripwire.yaml"


def select_cases(
    suite: Suite, lane: Lane, stored_ids: Sequence[str] | None = None
) -> list[CaseRef]:
    """Return the cases of `suite` that `lane` runs, in file order; the set ignores that order.

    A lane that uses a stored selection starts from the `stored_ids` still in the dataset.
    """
    refs = suite.get_dataset(lane).refs
    tripwire_path = suite.path.with_name(TRIPWIRE_FILE)
    if lane.per_segment and tripwire_path.exists():
        ids = _read_listed_ids(tripwire_path, refs)
    elif lane.per_segment:
        ids = {id for group in _shuffle_segments(refs) for _, id in group[: lane.per_segment]}
    elif lane.size:
        known_ids = {ref.id for ref in refs}
        first = [id for id in stored_ids or () if lane.uses_stored_selection and id in known_ids]
        ids = set(list(dict.fromkeys(first + _stratify_ids(refs)))[: lane.size])
    else:
        return list(refs)
    return [ref for ref in refs if ref.id in ids]


def _shuffle_segments(refs: list[CaseRef]) -> list[list[tuple[bytes, str]]]:
    """Return each segment's (hash, id) pairs, sorted by the hash of the id."""
    segments = defaultdict(list)
    for ref in refs:
        segments[ref.segment].append((hashlib.sha256(ref.id.encode()).digest(), ref.id))
    return [sorted(group) for group in segments.values()]


def _stratify_ids(refs: list[CaseRef]) -> list[str]:
    """Order the ids so that a prefix has one per segment first, then segments in proportion."""
    ranked = (
        (index > 0, (index + 0.5) / len(group), digest, id)
        for group in _shuffle_segments(refs)
        for index, (digest, id) in enumerate(group)
    )
    return [id for *_, id in sorted(ranked)]


def _read_listed_ids(path: Path, refs: list[CaseRef]) -> set[str]:
    document = read_document(path)
    listed = document.value
    if not isinstance(listed, dict) or not all(isinstance(ids, list) for ids in listed.values()):
        raise InvalidInputError(
            f"{path} must map each segment to a list of case ids. Correct or remove it."
        )
    segment_by_id = {ref.id: ref.segment for ref in refs}
    for segment, ids in listed.items():
        for index, id in enumerate(map(as_text, ids)):
            if segment_by_id.get(id) != segment:
                raise InvalidInputError(
                    f"{document.format_location((segment, index))}: the segment {segment!r} has "
                    f"no case {id!r}. Correct the list, or remove the file."
                )
    if not any(listed.values()):
        raise InvalidInputError(f"{path} lists no case. Fill it in, or remove it.")
    return {as_text(id) for ids in listed.values() for id in ids}
