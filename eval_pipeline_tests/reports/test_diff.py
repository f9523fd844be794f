import random

import pytest

from eval_pipeline.reporting.diff import diff_words

WORDS = ["order", "parcel", "refund.", "40", "days\n", "日本", "the", " "]


@pytest.mark.parametrize("word_count", [0, 1, 30, 3_000, 40_000])
def test_the_spans_hold_both_texts_whole_and_agree_on_the_unchanged_text(word_count):
    rng = random.Random(word_count)
    old_words = rng.choices(WORDS, k=word_count)
    new_words = [word if rng.random() > 0.002 else "edited" for word in old_words]
    texts = " ".join(["first", *old_words, "old"]), " ".join(["start", *new_words, "new"])

    sides = diff_words(*texts, None)

    assert tuple("".join(span.text for span in side) for side in sides) == texts
    old, new = ("".join(s.text for s in side if s.kind != "changed") for side in sides)
    assert old == new
    assert len(old) >= 0.98 * len(" ".join(old_words)) - 1
    assert sides[1][-1].text.endswith("new")


def test_a_truncated_diff_counts_the_changes_that_it_omits():
    _, spans = diff_words("same old " * 100, "same new " * 100, 90)
    assert spans[-1].text == "810 more characters omitted, with 90 of the changes"
