"""Inspect AI on the workload in this directory: GENERATOR JUDGE [CONCURRENCY to hand-tune]."""

import json
import sys
from pathlib import Path

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import GenerateConfig, get_model
from inspect_ai.scorer import model_graded_qa
from inspect_ai.solver import generate, system_message

generator, judge, *tuning = sys.argv[1:]
rubric = Path("rubric.md").read_text()
options, grading, judge_config = {}, {}, GenerateConfig()
if tuning:
    concurrency = int(tuning[0])
    options = {
        "max_connections": concurrency,
        "max_samples": 2 * concurrency,
        "log_realtime": False,
        "display": "none",
    }
    # As a system message, the rubric gets Inspect's own cache mark.
    judge_config = GenerateConfig(max_connections=concurrency, system_message=rubric)
    grading = {"template": "{question}\n{answer}\nEnd with GRADE: C or GRADE: I."}

with open("cases.jsonl") as lines:
    samples = [Sample(**json.loads(line), target="" if tuning else rubric) for line in lines]
task = Task(
    dataset=samples,
    solver=[system_message("system.md"), generate()],
    scorer=model_graded_qa(model=get_model(f"anthropic/{judge}", config=judge_config), **grading),
)
(log,) = eval(task, model=f"openai/{generator}", **options)

result = {"scored": 0, "score": None}
if log.results and log.results.scores:
    (graded,) = log.results.scores
    result = {"scored": graded.scored_samples, "score": 100 * graded.metrics["accuracy"].value}
Path("result.json").write_text(json.dumps(result))
