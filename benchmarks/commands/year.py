"""Makes a store's history from a few real runs, by copying their rows back through time."""

import json
import random
import re
import sqlite3
import subprocess
from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path
from uuid import uuid4

from benchmarks.commands.repositories import MERGED

COMMITS_ALREADY_COVERED = 6
INCIDENT_EVERY, INCIDENT_LASTS = 300, 3
# As many passing as failing cases are flaky, so that the flips leave the mean where it was.
FLAKY_SHARE, FLIP_CHANCE = 0.1, 0.2
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d")
_EPOCH = re.compile(r'(?<="timestamp": )[\d.]+')


class Year:
    def __init__(self, db: sqlite3.Connection) -> None:
        self.db, self.random = db, random.Random(0)

    def read_rows(self, table: str, column: str, value: object) -> list[dict]:
        query = f"SELECT * FROM {table} WHERE {column} = ?"
        return [dict(row) for row in self.db.execute(query, [value])]

    def insert(self, table: str, row: dict) -> int:
        names, marks = ", ".join(f'"{name}"' for name in row), ", ".join("?" * len(row))
        query = f"INSERT INTO {table} ({names}) VALUES ({marks})"
        return self.db.execute(query, [*row.values()]).lastrowid

    def read_original_rows(self, lane: str, sha: str) -> dict[str, list[dict]]:
        """By table, the small rows of a real run, its redraws and its Dagster run."""
        run = next(r for r in self.read_rows("evals_runs", "sha", sha) if r["lane"] == lane)
        runs = [run, *self.read_rows("evals_runs", "parent_id", run["id"])]
        found = {"evals_runs": runs}
        found["evals_spend"] = [
            s for r in runs for s in self.read_rows("evals_spend", "run_id", r["id"])
        ]
        key = f"shop:{lane}:{sha}"
        found["dynamic_partitions"] = self.read_rows("events.dynamic_partitions", "partition", key)
        found["runs"] = self.read_rows("runs", "partition", key)
        for table in ("run_tags", "event_logs"):
            found[table] = self.read_rows(table, "run_id", found["runs"][0]["run_id"])
        return found

    def copy(self, originals: dict[str, list[dict]], sha: str, ago: timedelta) -> None:
        run = originals["evals_runs"][0]
        names = {each["id"]: f"run-{uuid4().hex[:10]}" for each in originals["evals_runs"]}
        names |= {run["sha"]: sha, originals["runs"][0]["run_id"]: str(uuid4())}
        for table, rows in originals.items():
            for row in rows:
                new = {k: _move_timestamps(v, names, ago) for k, v in row.items() if k != "id"}
                if table == "evals_runs":
                    new |= {"id": names[row["id"]], "resume_key": uuid4().hex}
                    new["score_id"] = self._measure(row, new)
                elif table == "evals_spend":
                    new["month"] = f"{datetime.fromisoformat(run['started_at']) - ago:%Y-%m}"
                elif table == "dynamic_partitions":
                    self.insert(f"events.{table}", new)
                    continue
                self.insert(table, new)
        at = _move_timestamps(run["started_at"], {}, ago)
        task = {"suite": "shop", "lane": run["lane"], "sha": sha, "due_at": at, "state": "done"}
        self.insert("evals_tasks", task | {"key": f"shop:{run['lane']}:{sha}", "failures": 0})

    def _measure(self, run: dict, new: dict) -> int:
        """Copies the draws, flips some, and returns the id of the score that they come to."""
        db = self.db
        for table in ("evals_generations", "evals_verdicts"):
            columns = ", ".join(row["name"] for row in db.execute(f"PRAGMA table_info({table})"))
            values = columns.replace("run_id", "?")
            query = f"INSERT INTO {table} SELECT {values} FROM {table} WHERE run_id = ?"
            db.execute(query, [new["id"], run["id"]])
        [score] = self.read_rows("evals_scores", "id", run["score_id"])
        summary = json.loads(score["summary"])
        if run["purpose"] == "lane":
            self._swap_outcomes(run["id"], new["id"], int(summary["cases"] * FLAKY_SHARE / 2))
            rate = (
                "SELECT segment, 100.0 * avg(outcome = 'pass') FROM evals_verdicts WHERE run_id = ?"
            )
            total = db.execute(rate, [new["id"]]).fetchone()[1]
            segments = dict(db.execute(f"{rate} GROUP BY segment", [new["id"]]))
            summary |= {"score": total, "gate_score": total, "segments": segments}
        score |= {"id": None, "run_id": new["id"], "created_at": new["finished_at"]}
        score |= {"score": summary["score"], "summary": json.dumps(summary)}
        return self.insert("evals_scores", score)

    def _swap_outcomes(self, original: str, copy: str, each_way: int) -> None:
        query = (
            "SELECT case_id, outcome, checks, judge_reply FROM evals_verdicts "
            "WHERE run_id = ? AND outcome = ? ORDER BY case_digest LIMIT ?"
        )
        change = (
            "UPDATE evals_verdicts SET outcome = ?, checks = ?, judge_reply = ? "
            "WHERE run_id = ? AND case_id = ?"
        )
        sides = [
            self.db.execute(query, [original, o, each_way]).fetchall() for o in ("pass", "fail")
        ]
        for flaky, opposite in (sides, sides[::-1]):
            for row in flaky:
                if self.random.random() < FLIP_CHANCE:
                    self.db.execute(change, [*opposite[0][1:], copy, row["case_id"]])

    def copy_messages(self, ago: timedelta) -> None:
        """The real incident's page and recovery."""
        for row in self.db.execute("SELECT * FROM evals_outbox WHERE page LIMIT 2").fetchall():
            new = {name: _move_timestamps(row[name], {}, ago) for name in row.keys()}  # noqa: SIM118
            self.insert(
                "evals_outbox", new | {"id": None, "once": None, "key": f"{row['key']} {ago}"}
            )

    def add_earlier_snapshots(self, ago: timedelta) -> None:
        for row in self.db.execute("SELECT * FROM evals_sightings").fetchall():
            for quarter in (1, 2, 3):
                seen = _move_timestamps(row["first_seen"], {}, ago * quarter)
                earlier = {"resolved": f"{row['resolved']}-{quarter}", "alias": row["alias"]}
                self.insert("evals_sightings", earlier | {"first_seen": seen, "last_seen": seen})


def _move_timestamps(value: object, names: dict[str, str], ago: timedelta) -> object:
    if isinstance(value, float) and value > 1e9:
        return value - ago.total_seconds()
    if not isinstance(value, str):
        return value
    for old, new in names.items():
        value = value.replace(old, new)
    value = _EPOCH.sub(lambda found: str(float(found[0]) - ago.total_seconds()), value)
    return _TIMESTAMP.sub(lambda found: f"{datetime.fromisoformat(found[0]) - ago:%F %T}", value)


def fill_history(root: Path, day_count: int) -> None:
    def run_git(*arguments: str) -> list[str]:
        return subprocess.check_output(["git", *arguments], cwd=root, text=True).split()

    shas, (_, good, bad, tip) = run_git("rev-list", "main"), run_git("rev-parse", *MERGED)
    between = timedelta(days=day_count + 1) / len(shas)
    with closing(sqlite3.connect(root / ".evals/evals.db")) as db, db:
        db.row_factory = sqlite3.Row
        history = root / ".evals/dagster/history"
        db.execute("ATTACH ? AS dagster", [str(history / "runs.db")])
        db.execute("ATTACH ? AS events", [str(history / "runs/index.db")])
        year = Year(db)
        well, broken = year.read_original_rows("merge", good), year.read_original_rows("merge", bad)
        scheduled = {
            1: year.read_original_rows("tripwire", tip),
            7: year.read_original_rows("weekly", tip),
        }
        days = {int(timedelta(days=day) / between) + 2: day for day in range(1, day_count)}
        for depth, sha in reversed([*enumerate(shas)][1:]):
            if depth >= COMMITS_ALREADY_COVERED:
                down = depth > INCIDENT_EVERY and depth % INCIDENT_EVERY < INCIDENT_LASTS
                year.copy(broken if down else well, sha, between * depth)
                if down and depth % INCIDENT_EVERY == 1:
                    year.copy_messages(between * depth)
            for every, originals in scheduled.items():
                if (day := days.get(depth)) and day % every == 0 and day + every <= day_count:
                    year.copy(originals, sha, timedelta(days=day))
        year.add_earlier_snapshots(timedelta(days=91))
        renumber_scores(db)


def renumber_scores(db: sqlite3.Connection) -> None:
    """Give the scores ids in order of time. The gate distrusts a score that precedes older ones."""
    ids = [row[0] for row in db.execute("SELECT id FROM evals_scores ORDER BY created_at, id")]
    new_ids = [*enumerate(ids, max(ids) + 1)]
    db.executemany("UPDATE evals_scores SET id = ? WHERE id = ?", new_ids)
    db.execute("CREATE INDEX by_score ON evals_runs (score_id)")
    db.executemany("UPDATE evals_runs SET score_id = ? WHERE score_id = ?", new_ids)
    db.execute("DROP INDEX by_score")
