"""Compares the ranking checks with trec_eval: python -m benchmarks.differential.ranking

A retriever's scores are generated with ties and repeated ids. trec_eval receives each id's best
score. The checks receive the whole list, in trec_eval's order: by score, then by id, descending.
"""

import argparse
import asyncio
import json
import subprocess
from random import Random

from benchmarks.peers.installs import TREC_EVAL, get_python_path, install
from eval_pipeline.answer import Answer, Passage
from eval_pipeline.checks.base import CheckContext
from eval_pipeline.checks.parsing import parse_check

CUTOFFS = (1, 3, 5, 10)
TOLERANCE = 1e-9
# Each of trec_eval's measures, and the check that should equal it.
CHECKS = {
    "set_recall": {"type": "recall_at_k"},
    "set_P": {"type": "precision_at_k"},
    "recip_rank": {"type": "mrr"},
    "ndcg": {"type": "ndcg"},
    **{
        f"{measure}_{k}": {"type": type_name, "k": k}
        for measure, type_name in [
            ("recall", "recall_at_k"),
            ("P", "precision_at_k"),
            ("ndcg_cut", "ndcg"),
        ]
        for k in CUTOFFS
    },
}
DRIVER = """
import json, sys, pytrec_eval
grades, scores, measures = json.load(sys.stdin)
json.dump(pytrec_eval.RelevanceEvaluator(grades, measures).evaluate(scores), sys.stdout)
"""


def generate_query(random):
    """Return the grade of each judged id, and the retrieved (score, id) pairs, best first."""
    ids = [f"d{index}" for index in range(15)]
    max_grade = random.choice([1, 3])
    grades = {id: random.randint(0, max_grade) for id in random.sample(ids, random.randint(1, 8))}
    length = random.choice([0, 1, 3, 8, 20])
    hits = [(float(random.randint(1, 6)), random.choice(ids)) for _ in range(length)]
    return grades, sorted(hits, reverse=True)


def score_with_trec_eval(queries):
    install(TREC_EVAL)
    grades = {str(index): query[0] for index, query in enumerate(queries)}
    scores = {
        str(index): {id: score for score, id in reversed(hits)}
        for index, (_, hits) in enumerate(queries)
    }
    output = subprocess.check_output(
        [get_python_path(TREC_EVAL), "-c", DRIVER],
        input=json.dumps([grades, scores, list(CHECKS)]),
        text=True,
    )
    results = json.loads(output)
    return [results[str(index)] for index in range(len(queries))]


async def compare_metrics(query_count, seed):
    random = Random(seed)
    queries = [generate_query(random) for _ in range(query_count)]
    checks = {measure: parse_check(written) for measure, written in CHECKS.items()}
    differences = []
    for (grades, hits), expected in zip(queries, score_with_trec_eval(queries), strict=True):
        answer = Answer("", retrieved=[Passage(id) for _, id in hits])
        context = CheckContext(answer, grades, files=None, run_function=None)
        for measure, check in checks.items():
            differences.append(abs((await check.run(context)).value - expected[measure]))
    counts = {
        "tied scores": sum(len(dict(hits)) < len(hits) for _, hits in queries),
        "repeated ids": sum(len({id for _, id in hits}) < len(hits) for _, hits in queries),
        "nothing retrieved": sum(not hits for _, hits in queries),
        "nothing relevant": sum(not any(grades.values()) for grades, _ in queries),
    }
    mismatch_count = sum(not difference <= TOLERANCE for difference in differences)
    print(f"{query_count} rankings: " + ", ".join(f"{n} with {key}" for key, n in counts.items()))
    print(f"{len(differences)} values, {mismatch_count} differ, by at most {max(differences):.1e}")
    return mismatch_count


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rankings", type=int, default=2000)
parser.add_argument("--seed", type=int, default=1)
if __name__ == "__main__":
    arguments = parser.parse_args()
    raise SystemExit(asyncio.run(compare_metrics(arguments.rankings, arguments.seed)) > 0)
