"""`evals run --watch`, driven by saves. Each step blocks on the command's next line of output."""

import json
import os
import threading
from contextlib import contextmanager

from eval_pipeline_tests.support.project import SUITE, build_marked_cases

CHECK = "def check(case, answer):\n    return {}\n"
TIMEOUT_S = 120


@contextmanager
def start_watch(project):
    with project.start("run", SUITE, "--watch", "--json") as process:
        timer = threading.Timer(TIMEOUT_S, process.kill)
        timer.start()
        try:
            yield process
        finally:
            timer.cancel()
            process.terminate()
            process.communicate()
    assert process.returncode == 0


def read_run(process):
    line = process.stdout.readline()
    assert line, process.stderr.read()
    return json.loads(line)


def read_until(process, text):
    assert any(text in line for line in process.stderr)


def write_application_suite(project, source):
    cases = [{"id": f"c{n}", "input": str(n), "expected": "a"} for n in range(2)]
    generation, checks = {"python": "app:answer"}, [{"type": "equals"}]
    project.write_suite(cases, generation=generation, judge=None, checks=checks)
    project.write("app.py", source)
    project.commit()


def test_edits_to_code_dataset_suite_and_checks_take_effect(project):
    project.write("words.py", "WORD = 'a'\n")
    project.write("rules.py", CHECK.format("1 == 1"))
    write_application_suite(project, "import words\ndef answer(case):\n    return words.WORD\n")
    with start_watch(project) as process:
        assert read_run(process)["score"] == 100
        project.write("words.py", "WORD = 'b'\n")
        assert read_run(process)["comparison"]["delta"] == -100
        with (project.root / "suites/shop/cases.jsonl").open("a") as file:
            file.write('{"id": "c2", "input": "2", "expected": "b"}\n')
        assert round(read_run(process)["score"]) == 33
        valid_suite = (project.root / SUITE).read_text()
        project.write(SUITE, "version: [")
        read_until(process, "error: ")
        project.write(SUITE, valid_suite)
        project.update_suite(checks=[{"type": "python", "value": "rules:check"}])
        while (run := read_run(process))["score"] != 100:
            assert round(run["score"]) == 33
        project.write("rules.py", CHECK.format("1 == 2"))
        assert read_run(process)["score"] == 0


def test_a_prompt_edit_is_not_answered_from_the_cache(project, provider):
    project.write_suite(build_marked_cases(2))
    project.commit()
    with start_watch(project) as process:
        first = read_run(process)
        project.write("suites/shop/system.md", "Answer briefly.")
        second = read_run(process)
        assert second["comparison"]["base"]["runs"] == [first["run_id"]] and second["cost_usd"] > 0
        project.write("suites/shop/system.md", "Answer questions about orders.")
        assert read_run(process)["cost_usd"] == 0


def test_a_save_during_a_run_cancels_it_and_only_the_new_result_is_printed(project, tmp_path):
    fifo = tmp_path / "started"
    os.mkfifo(fifo)
    source = f"import time\ndef answer(case):\n    open({str(fifo)!r}, 'w')\n    time.sleep(99)\n"
    write_application_suite(project, source)
    with start_watch(project) as process:
        fifo.read_text()
        project.write("app.py", "def answer(case):\n    return 'a'\n")
        run = read_run(process)
        assert (run["score"], run["comparison"]) == (100, None)


def test_an_application_that_writes_into_the_tree_does_not_loop(project):
    source = """
        import uuid
        def answer(case):
            open(f"{uuid.uuid4()}.log", "w").close()
            return "a"
    """
    write_application_suite(project, source)
    with start_watch(project) as process:
        read_until(process, "Add the application's output to .gitignore")
        assert read_run(process)["score"] == 100
        project.write("app.py", "def answer(case):\n    return 'b'\n")
        assert read_run(process)["score"] == 0


def test_each_edit_of_an_ignored_dotenv_file_takes_effect(project):
    project.write(".gitignore", ".env\n")
    project.write(".env", "WORD=a")
    write_application_suite(project, "def answer(case):\n    return open('.env').read()[5]\n")
    with start_watch(project) as process:
        assert read_run(process)["score"] == 100
        for word, expected_score in (("b", 0), ("a", 100), ("c", 0)):
            project.write(".env", f"WORD={word}")
            assert read_run(process)["score"] == expected_score
