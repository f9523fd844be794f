"""Scores answers with Inspect's own scorers. Runs in Inspect's environment."""

import json
from pathlib import Path

from inspect_ai import Task, eval
from inspect_ai.dataset import json_dataset
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import choice, match
from inspect_ai.solver import generate, multiple_choice

answers = json.loads(Path("answers.json").read_text())
dataset = json_dataset("source.jsonl")


def get_answer(messages, *_):
    index = int(messages[-1].text.partition("Question ")[2].split()[0])
    output = ModelOutput.from_content("mockllm/model", answers[index])
    # Without usage, the mock model downloads a tokenizer.
    output.usage = ModelUsage()
    return output


if dataset[0].choices:
    task = Task(dataset, solver=multiple_choice(multiple_correct=True), scorer=choice())
else:
    task = Task(dataset, solver=generate(), scorer=match(numeric=True))
[log] = eval(task, model=get_model("mockllm/model", custom_outputs=get_answer), display="none")
assert log.status == "success", log.error
verdicts = {sample.id: next(iter(sample.scores.values())).value == "C" for sample in log.samples}
Path("verdicts.json").write_text(
    json.dumps([verdicts[str(index)] for index in range(len(answers))])
)
