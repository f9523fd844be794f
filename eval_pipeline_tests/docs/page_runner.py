"""Follows a page of the manual in a project, as a reader would.

A how-to page has a test in `test_how_to_NAME.py`. The test creates what the page assumes, calls
`follow_page`, and asserts the outcome. Code blocks are handled in order:

- A block with a file name, ```python title="app.py", is written to that file.
- ```yaml title="add to suites/shop/suite.yaml" is appended to that file.
- Each line of a ```sh block is run, and must exit with 0, or with N if it ends in `# exits N`.
  `cd` and `export` last to the end of the page. A line that ends in `# keeps running` must print
  an address, and is then stopped.
- Each line of a ```text block must be in the output of the preceding ```sh block. Numbers, ids and
  spacing may differ, and `…` stands for any text.
- Other blocks are not run. Use ```console for commands that need a real outside service.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from eval_pipeline_tests.support.fork_server import run_evals
from eval_pipeline_tests.support.servers import Service

ROOT = Path(__file__).parents[2]
_CODE_BLOCK = re.compile(r'^```(\w+)(?: title="([^"]+)")?\n(.*?)^```', re.DOTALL | re.MULTILINE)
_VARYING_TEXT = re.compile(r"\b[0-9a-f]{7,}\b|\d[\d,.]*")


def follow_page(project, page, placeholders=None):
    """Follow `page`, a path in the repository, and return the output of each command.

    `placeholders` maps a word such as RUN_ID to its value, or to a function that returns it when
    the word is reached.
    """
    session = PageSession(project, placeholders or {})
    outputs, block_output = [], ""
    for language, title, text in _CODE_BLOCK.findall((ROOT / page).read_text()):
        if title:
            session.write_file(title, text)
        elif language == "sh":
            lines = text.replace("\\\n", "").splitlines()
            block_outputs = [session.run_line(line) for line in lines if line.partition("#")[0]]
            outputs += block_outputs
            block_output = "\n".join(block_outputs)
        elif language == "text":
            for line in text.splitlines():
                pattern = ".*".join(map(re.escape, _normalize_text(line).split("…")))
                assert re.search(pattern, _normalize_text(block_output)), (line, block_output)
    assert outputs, f"{page} has no commands"
    return outputs


class PageSession:
    """The working directory and the environment of a reader's shell."""

    def __init__(self, project, placeholders):
        self._project, self._placeholders, self._directory = project, placeholders, project.root
        project.set_environment(PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        for role in ("AUTHOR", "COMMITTER"):
            identity = {"NAME": "Developer", "EMAIL": "developer@example.com"}
            project.set_environment(**{f"GIT_{role}_{key}": each for key, each in identity.items()})

    def write_file(self, title, text):
        path, text = self._directory / title.removeprefix("add to "), self._substitute(text)
        if title.startswith("add to "):
            text = f"{path.read_text()}\n{text}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def run_line(self, line):
        line = self._substitute(line)
        command, _, comment = line.partition(" # ")
        program, *arguments = shlex.split(command)
        is_simple = not re.search(r"[$|&<>;*`]", command)
        if program == "cd":
            self._directory = (self._directory / arguments[0]).resolve()
            return ""
        if program == "export":
            for name in re.findall(r"(?<= )(\w+)=", command):
                value = self._run_shell(f'{command}; printf %s "${name}"').stdout
                self._project.set_environment(**{name: value})
            return ""
        if "keeps running" in comment:
            log = self._project.root.parent / "page.log"
            log.write_text("")
            with Service([program, *arguments, "--port", "0"], self._directory, log) as service:
                service.wait_until(lambda: " is at http://" in log.read_text())
                service.stop()
            return log.read_text()
        if program == "evals" and is_simple:
            process = run_evals(arguments, self._directory, dict(os.environ))
        else:
            process = self._run_shell(command)
        output = process.stdout + process.stderr
        expected_status = int(match[1]) if (match := re.search(r"exits (\d)", comment)) else 0
        assert process.returncode == expected_status, f"{line}\n{output}"
        return output

    def _run_shell(self, command):
        arguments = ["bash", "-eo", "pipefail", "-c", command]
        return subprocess.run(arguments, cwd=self._directory, capture_output=True, text=True)

    def _substitute(self, text):
        for word, value in self._placeholders.items():
            if word in text:
                text = text.replace(word, str(value() if callable(value) else value))
        return text


def _normalize_text(text):
    return " ".join(_VARYING_TEXT.sub("0", text).split())
