"""A small application whose code, model, index and grader can each be made to fail some cases."""

import json

from eval_pipeline.services.diagnosis import PreparedBisection, attribute_drop
from eval_pipeline.services.workspace import Workspace

CAUSES = ("code", "model", "retrieval", "judge")
APPLICATION = """
    import collections, json, os, pathlib, random
    from bugs import BROKEN

    state_path = pathlib.Path(os.environ["STATE_PATH"])
    state = json.loads(state_path.read_text())
    # Each process draws differently, and the same seed gives the same draws again.
    with state_path.with_suffix(".starts").open("a") as starts:
        starts.write(".")
        start = starts.tell()
    calls = collections.Counter()

    async def answer(case):
        id = case["id"]
        calls[id] += 1
        if id in state.get("crash", ()):
            raise LookupError("the order book has no such row")
        text = "stale" if id in state.get("retrieval", ()) else "fresh"
        passages = [{"id": id, "text": text}]
        if not state.get("ignores_replay"):
            passages = case.get("retrieved", passages)
        sample = random.Random(f"{state['seed']} {start} {id} {calls[id]}").random()
        intact = id not in BROKEN and id not in state.get("model", ())
        rate = 1 if state.get("noisy_judge") else case["metadata"]["rate"]
        passes = sample < rate * state.get("rate_scale", 1)
        right = intact and passes and passages[0]["text"] == "fresh"
        reply = {"output": f"{'right' if right else 'wrong'} {id}", "cost_usd": state.get("usd")}
        return reply if state.get("hides_passages") else reply | {"retrieved": passages}
"""
GRADER = """
    import json, pathlib, random

    state = json.loads(pathlib.Path({state_path!r}).read_text())

    def grade(output, metadata):
        mark, id = output.split()
        passes = not state.get("noisy_judge") or random.random() < metadata["rate"]
        return mark == "right" and passes and id not in state.get("judge", ())
"""


class FaultyApplication:
    """Commits the application and its suite to `project`. Case n passes at `rates[n]`."""

    def __init__(self, project, rates, seed=0, **state):
        self.project, self._state_path, self._state = (
            project,
            project.root.parent / "state.json",
            {},
        )
        self.update_state(seed=seed, **state)
        cases = [
            {"id": f"c{n}", "input": f"Order {n}?", "segment": f"s{n % 2}", "metadata": {"rate": r}}
            for n, r in enumerate(rates)
        ]
        project.write("shop.py", APPLICATION)
        project.write("bugs.py", "BROKEN = []")
        project.write("suites/shop/grader.py", GRADER.format(state_path=str(self._state_path)))
        project.write(".gitignore", "__pycache__")
        project.write_suite(
            cases,
            generation={"python": "shop:answer", "env": {"STATE_PATH": str(self._state_path)}},
            judge=None,
            checks=[{"type": "python", "value": "grader.py:grade"}],
            thresholds=None,
        )
        self.first_sha = project.commit("Add the application")

    def update_state(self, **state):
        """Update the state outside the repository, which the application and grader read."""
        self._state |= state
        self._state_path.write_text(json.dumps(self._state))

    def inject_fault(self, cause, indexes):
        """Make `cause` (one of CAUSES, "crash" or None) fail the cases at `indexes`."""
        ids = [f"c{n}" for n in indexes]
        if cause == "code":
            self.project.write("bugs.py", f"BROKEN = {ids}")
        elif cause:
            self.update_state(**{cause: ids})


def run_attribution(project, *refs):
    """Return the attribution of `project`; `refs` are the bad and the good commit."""
    with Workspace(project.root) as workspace:
        return attribute_drop(workspace, project.load_suite(), *refs)


def quote_bisection(project, good, bad):
    """Return the quote for a search of `project` from `good` to `bad`."""
    with Workspace(project.root) as workspace:
        return PreparedBisection(workspace, project.load_suite(), good, bad).quote


def run_bisection(project, good, bad):
    """Return the result of a search of `project` from `good` to `bad`."""
    with Workspace(project.root) as workspace:
        return PreparedBisection(workspace, project.load_suite(), good, bad).run()
