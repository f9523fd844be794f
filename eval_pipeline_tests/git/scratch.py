"""Scratch repositories."""

import subprocess

from eval_pipeline.git import Repository

SETTINGS = (
    "user.name=Developer",
    "user.email=developer@example.com",
    "commit.gpgSign=false",
    "tag.gpgSign=false",
    "protocol.file.allow=always",
)


class Scratch:
    def __init__(self, root, clone_of=None, *clone_options):
        root.mkdir(parents=True)
        self.root = root.resolve()
        if clone_of:
            self.run_git("clone", *clone_options, clone_of.root.as_uri(), ".")
        else:
            self.run_git("init", "--template=", "--initial-branch=main")
        self.repository = Repository(self.root)

    def run_git(self, *arguments):
        options = [argument for setting in SETTINGS for argument in ("-c", setting)]
        command = ["git", *options, *arguments]
        result = subprocess.run(command, cwd=self.root, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)

    def commit(self, files, subject="Change"):
        self.write(files)
        self.run_git("add", "--all")
        self.run_git("commit", "--allow-empty", "-m", subject)
        return self.run_git("rev-parse", "HEAD")
