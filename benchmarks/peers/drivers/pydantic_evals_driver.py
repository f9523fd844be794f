"""pydantic-evals on the workload in this directory: GENERATOR JUDGE [CONCURRENCY to tune]."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

from pydantic_ai import Agent
from pydantic_ai.models import infer_model
from pydantic_evals import Case, Dataset
from pydantic_evals.evaluators import Evaluator, EvaluatorContext, LLMJudge
from pydantic_evals.evaluators.llm_as_a_judge import GradingOutput

generator, judge, *tuning = sys.argv[1:]
rubric = Path("rubric.md").read_text()
assistant = Agent(f"openai:{generator}", instructions=Path("system.md").read_text())


async def generate_answer(question: str) -> str:
    return (await assistant.run(question)).output


@dataclass
class CachingJudge(Evaluator):
    """LLMJudge puts the rubric last, where no cache mark helps. This one puts it first."""

    agent = Agent(
        f"anthropic:{judge}",
        instructions=rubric,
        output_type=GradingOutput,
        model_settings={"anthropic_cache_instructions": True},
    )

    async def evaluate(self, ctx: EvaluatorContext) -> bool:
        graded = await self.agent.run(f"<Input>{ctx.inputs}</Input><Output>{ctx.output}</Output>")
        return graded.output.pass_


# Given only a name, LLMJudge builds a client for every call.
judge_model = infer_model(f"anthropic:{judge}")
options, evaluator = {}, LLMJudge(rubric, model=judge_model, include_input=True)
if tuning:
    from tenacity import stop_after_attempt, wait_random_exponential

    retry = {"stop": stop_after_attempt(10), "wait": wait_random_exponential(0.5, max=8)}
    evaluator = CachingJudge()
    options = {
        "max_concurrency": int(tuning[0]),
        "retry_task": retry,
        "retry_evaluators": retry,
        "progress": False,
    }

with open("cases.jsonl") as lines:
    cases = [Case(name=row["id"], inputs=row["input"]) for row in map(json.loads, lines)]
dataset = Dataset(name="workload", cases=cases, evaluators=[evaluator])
report = dataset.evaluate_sync(generate_answer, **options)

verdicts = [verdict.value for case in report.cases for verdict in case.assertions.values()]
score = 100 * sum(verdicts) / len(verdicts) if verdicts else None
Path("result.json").write_text(json.dumps({"scored": len(verdicts), "score": score}))
