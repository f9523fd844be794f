"""A help-centre assistant that finds the closest articles by their words and quotes the best."""

import json
import math
import re
from collections import Counter
from pathlib import Path

ARTICLES = json.loads(Path(__file__).with_name("articles.json").read_text())
MAX_PASSAGES = 2
STEM_LENGTH = 5
STOP_WORDS = {"and", "can", "for", "from", "has", "how", "the", "what", "you", "your"}


def extract_stems(text):
    words = set(re.findall(r"[a-z]{3,}", text.lower())) - STOP_WORDS
    return {word[:STEM_LENGTH] for word in words}


INDEX = {name: extract_stems(text) for name, text in ARTICLES.items()}
ARTICLE_COUNTS = Counter(stem for stems in INDEX.values() for stem in stems)


def retrieve_passages(question):
    question_stems = extract_stems(question)
    scores = {
        name: sum(math.log(len(INDEX) / ARTICLE_COUNTS[stem]) for stem in question_stems & stems)
        for name, stems in INDEX.items()
    }
    best = sorted(scores, key=scores.get, reverse=True)[:MAX_PASSAGES]
    return [{"id": name, "text": ARTICLES[name]} for name in best if scores[name] > 0]


def answer(case):
    # The pipeline sends `retrieved` when it replays a stored retrieval.
    passages = case["retrieved"] if "retrieved" in case else retrieve_passages(case["input"])
    if not passages:
        return {"output": "The help centre has no article on that.", "retrieved": []}
    return {"output": f"{passages[0]['text']} [{passages[0]['id']}]", "retrieved": passages}
