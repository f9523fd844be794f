"""Compares classification metrics with scikit-learn's, on a real classifier's answers.

Run it with a Python that has scikit-learn, and with `evals` on PATH:

    python benchmarks/differential/classification.py CASES.jsonl

Each case has `id`, `input`, `expected` and `segment`. The file is only read.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from sklearn import metrics

# Each case is answered by a model that was trained on the other four fifths of the cases. One case
# in 50 raises an error, and one gets an answer that is no label.
APPLICATION = """
import json
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.naive_bayes import ComplementNB
from sklearn.pipeline import make_pipeline

with open({path!r}, encoding="utf-8") as file:
    CASES = [json.loads(line) for line in file]
INDEXES = {{case["id"]: index for index, case in enumerate(CASES)}}
MODELS = []
for fold in range(5):
    rows = [case for index, case in enumerate(CASES) if index % 5 != fold]
    model = make_pipeline(TfidfVectorizer(), ComplementNB())
    MODELS.append(model.fit([row["input"] for row in rows], [row["expected"] for row in rows]))

def answer(case):
    index = INDEXES[case["id"]]
    if index % 50 == 7:
        raise ValueError("the classifier failed")
    return "not sure" if index % 50 == 8 else str(MODELS[index % 5].predict([case["input"]])[0])
"""
NO_LABEL = "(none)"
TOLERANCE = 1e-6


def run_command(directory, *command):
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(f"{command} exited {process.returncode}\n{process.stdout}{process.stderr}")
    return process.stdout


def run_classifier(directory, cases_path, segments):
    """Return the run's JSON, the gate's JSON and the exported draws."""
    suite = {
        "version": 1,
        "dataset": "cases.jsonl",
        "generation": {"python": "application:answer", "interpreter": sys.executable},
        "checks": [{"type": "equals"}],
        "metrics": ["classification"],
        "gates": [{"metric": "macro_f1", "segment": name, "min": 2} for name in segments],
        "limits": {"concurrency": 1},
    }
    (directory / "suite.yaml").write_text(json.dumps(suite))
    (directory / "cases.jsonl").write_bytes(cases_path.read_bytes())
    (directory / "application.py").write_text(APPLICATION.format(path=str(cases_path)))
    (directory / ".gitignore").write_text("__pycache__\ndraws.csv\n")
    git = ("git", "-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.com")
    for arguments in (("init", "-qb", "main"), ("add", "-A"), ("commit", "-qm", "Add the suite")):
        run_command(directory, *git, *arguments)
    run = json.loads(run_command(directory, "evals", "run", "suite.yaml", "--json"))
    gate = run_command(directory, "evals", "gate", "suite.yaml", "--sha", "HEAD", "--json")
    run_command(directory, "evals", "export", run["run_id"], "--out", "draws.csv")
    with (directory / "draws.csv").open(encoding="utf-8-sig") as file:
        return run, json.loads(gate), list(csv.DictReader(file))


def compute_reference(draws):
    """Return scikit-learn's metrics in points, and its nonzero confusion cells."""
    expected = [draw["expected"] for draw in draws]
    labels = sorted(set(expected))
    predicted = [draw["output"] if draw["output"] in labels else NO_LABEL for draw in draws]
    options = {"labels": labels, "zero_division": 0}
    values = {"accuracy": metrics.accuracy_score(expected, predicted)}
    for average in ("macro", "weighted"):
        values[f"{average}_f1"] = metrics.f1_score(expected, predicted, average=average, **options)
    by_label = metrics.precision_recall_fscore_support(expected, predicted, **options)
    for kind, scores in zip(("precision", "recall", "f1"), by_label[:3], strict=True):
        values |= {f"{kind}:{label}": score for label, score in zip(labels, scores, strict=True)}
    names = [*labels, NO_LABEL]
    matrix = metrics.confusion_matrix(expected, predicted, labels=names)
    cells = {(names[i], names[j]): matrix[i, j] for i, j in zip(*matrix.nonzero(), strict=True)}
    return {name: 100 * value for name, value in values.items()}, cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    cases_path = parser.parse_args().cases.resolve()
    segments = sorted({json.loads(line)["segment"] for line in cases_path.read_text().splitlines()})
    with tempfile.TemporaryDirectory() as directory:
        run, gate, draws = run_classifier(Path(directory), cases_path, segments)
    values, cells = compute_reference(draws)
    differences = [abs(run["metrics"][name] - value) for name, value in values.items()]
    for result in gate["metrics"]:
        in_segment = [draw for draw in draws if draw["segment"] == result["segment"]]
        differences.append(abs(result["value"] - compute_reference(in_segment)[0]["macro_f1"]))
    has_same_cells = cells == {
        (cell["expected"], cell["predicted"] or NO_LABEL): cell["cases"]
        for cell in run["confusion_matrix"]
    }
    print({name: run["metrics"][name] for name in ("accuracy", "macro_f1", "weighted_f1")})
    print(f"{len(differences)} values, largest difference {max(differences):.1e} points")
    print(f"{len(cells)} confusion cells: {'equal' if has_same_cells else 'DIFFERENT'}")
    raise SystemExit(int(max(differences) > TOLERANCE or not has_same_cells))


if __name__ == "__main__":
    main()
