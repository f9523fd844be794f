import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from eval_pipeline.errors import CouldNotMeasure, InvalidInputError
from eval_pipeline.git import Repository, find_root
from eval_pipeline_tests.git.scratch import Scratch


@pytest.fixture
def project(tmp_path):
    return Scratch(tmp_path / "a project")


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    origin = Scratch(tmp_path_factory.mktemp("origin") / "project")
    origin.shas = [origin.commit({"n.txt": str(n), f"{n}.txt": ""}) for n in range(4)]
    origin.run_git("tag", "-a", "-m", "First", "v1", origin.shas[0])
    origin.run_git("branch", "older", origin.shas[1])
    return origin


@pytest.fixture
def shallow(origin, tmp_path):
    return Scratch(tmp_path / "clone", origin, "--depth=1", "--no-tags")


def test_the_root_is_found_from_any_path_in_it(project, tmp_path, monkeypatch):
    project.write({"suites/a/suite.yaml": ""})
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "a hook's repository"))
    assert find_root(project.root / "suites/a/suite.yaml") == project.root
    assert Repository.from_path(project.root / "suites").get_head() is None
    assert find_root(tmp_path / "suite.yaml") == tmp_path.resolve()
    with pytest.raises(InvalidInputError, match="git init"):
        Repository.from_path(tmp_path)


def test_short_shas_branches_and_annotated_tags_resolve_to_commits(origin):
    first, second, third, last = origin.shas
    refs = [third[:7].upper(), "v1", "older", "HEAD", "main~1"]
    assert [origin.repository.resolve(ref) for ref in refs] == [third, first, second, last, third]


@pytest.mark.parametrize(
    "ref", ["nope", "", "--all", "^main", "main..older", "f" * 40, "a\0b", "*"]
)
def test_a_ref_that_names_no_commit_is_rejected(shallow, ref):
    with pytest.raises(InvalidInputError, match="no commit, branch or tag"):
        shallow.repository.resolve(ref)


def test_a_name_that_is_both_branch_and_tag_is_refused(project):
    project.commit({})
    project.run_git("tag", "release")
    project.commit({})
    project.run_git("branch", "release")
    with pytest.raises(InvalidInputError, match="ambiguous"):
        project.repository.resolve("release")


@pytest.mark.parametrize("ref_form", ["full", "short", "older", "HEAD~2"])
def test_a_shallow_clone_fetches_what_it_lacks(origin, shallow, ref_form):
    expected_sha = origin.shas[1]
    ref = {"full": expected_sha, "short": expected_sha[:8]}.get(ref_form, ref_form)
    with pytest.raises(InvalidInputError):
        shallow.repository.resolve(ref, fetch=False)
    assert shallow.repository.resolve(ref) == expected_sha
    with shallow.repository.checkout(expected_sha) as directory:
        assert (directory / "n.txt").read_text() == "1"


def test_a_shallow_clone_is_deepened_for_history(origin, shallow):
    assert shallow.repository.list_changed_paths(origin.shas[3]) == ["3.txt", "n.txt"]
    assert shallow.repository.list_first_parents("main", limit=3) == origin.shas[:0:-1]
    assert shallow.repository.resolve("v1") == origin.shas[0]


def test_ancestry_is_known_in_a_shallow_clone(origin, shallow):
    assert shallow.repository.is_ancestor(origin.shas[0], origin.shas[3])
    assert not shallow.repository.is_ancestor(origin.shas[3], origin.shas[0])
    assert not shallow.repository.is_ancestor("f" * 40, origin.shas[0])


def test_the_tip_follows_the_remote_only_when_asked(project, tmp_path):
    old = project.commit({})
    clone = Scratch(tmp_path / "clone", project)
    new = project.commit({"a": ""})
    assert clone.repository.resolve_tip("main") == old
    assert clone.repository.resolve_tip("main", fetch=True) == new
    assert (
        clone.repository.resolve_tip("main"),
        clone.repository.resolve_tip("main", "origin"),
    ) == (old, new)
    clone.run_git("checkout", "--detach")
    clone.run_git("branch", "-D", "main")
    assert clone.repository.resolve_tip("main") == new
    assert clone.repository.resolve_tip("absent", fetch=True) is None
    clone.run_git("remote", "set-url", "origin", str(tmp_path / "gone"))
    with pytest.raises(CouldNotMeasure, match="ls-remote"):
        clone.repository.resolve_tip("main", fetch=True)


def test_history_follows_first_parents(project):
    root = project.commit({"a": ""})
    project.run_git("checkout", "-b", "side")
    project.commit({"b ü": ""})
    project.run_git("checkout", "main")
    second = project.commit({"c": ""}, "Añadir <c>")
    project.run_git("merge", "side", "-m", "Merge")
    repository, merge = project.repository, project.repository.get_head()
    assert repository.list_first_parents("main") == [merge, second, root]
    assert repository.list_first_parents("main", since_sha=root) == [merge, second]
    assert (repository.list_changed_paths(merge), repository.list_changed_paths(root)) == (
        ["b ü"],
        ["a"],
    )
    commit = repository.get_commit(second[:8])
    assert (commit.sha, commit.subject) == (second, "Añadir <c>")
    assert (commit.email, commit.committed_at.tzname()) == ("developer@example.com", "UTC")


def test_every_kind_of_change_is_dirty_and_the_index_is_not_written(project):
    names = ["edited", "staged", "deleted", "assumed", "skipped", "marked but same", "touched"]
    project.commit(dict.fromkeys(names, "old") | {".gitignore": "*.log"})
    project.run_git("update-index", "--assume-unchanged", "assumed", "marked but same")
    project.run_git("update-index", "--skip-worktree", "skipped")
    project.run_git("config", "status.showUntrackedFiles", "no")
    assert project.repository.list_dirty_paths() == []
    changed = ["assumed", "edited", "new/é.py", "skipped", "staged"]
    project.write(dict.fromkeys([*changed, "run.log"], "new"))
    project.run_git("add", "staged")
    project.write({"touched": "old"})
    (project.root / "deleted").unlink()
    index = (project.root / ".git/index").read_bytes()
    assert project.repository.list_dirty_paths() == sorted([*changed, "deleted"])
    assert (project.root / ".git/index").read_bytes() == index


def test_files_are_read_from_the_commit_through_its_links(project):
    project.write({"prompts/real.md": "committed\n"})
    (project.root / "link.md").symlink_to("prompts/real.md")
    (project.root / "directory").symlink_to("prompts")
    (project.root / "out.md").symlink_to("../elsewhere")
    sha = project.commit({})
    project.write({"prompts/real.md": "edited", "new.md": ""})
    for path in ("link.md", "directory/real.md", Path("prompts/../prompts/real.md")):
        assert project.repository.read(sha, path) == b"committed\n"
        assert project.repository.is_tracked(sha, path)
    for path in ("out.md", "new.md", "prompts", "../elsewhere", "x blob 1"):
        assert project.repository.read(sha, path) is None
    assert not project.repository.is_tracked(sha, "new.md")


def test_a_checkout_is_exact_and_does_not_modify_the_repository(project):
    files = {".gitattributes": "kept/* export-ignore export-subst\n", "kept/a": "$Format:%H$\n"}
    sha = project.commit(files)
    project.commit({"later": ""})
    project.run_git("sparse-checkout", "set", "elsewhere")
    project.run_git("config", "core.autocrlf", "true")

    def read_all_files():
        return {path: path.read_bytes() for path in project.root.rglob("*") if path.is_file()}

    before = read_all_files()
    with project.repository.checkout(sha) as directory:
        assert {path.name for path in directory.iterdir()} == {".git", ".gitattributes", "kept"}
        assert (directory / "kept/a").read_bytes() == b"$Format:%H$\n"
        assert (Repository(directory).get_head(), Repository(directory).list_dirty_paths()) == (
            sha,
            [],
        )
    assert not directory.parent.exists()
    assert read_all_files() == before


def test_a_partial_clone_fetches_the_files_of_an_old_commit(origin, tmp_path):
    origin.run_git("config", "uploadpack.allowFilter", "true")
    clone = Scratch(tmp_path / "clone", origin, "--filter=blob:none")
    with clone.repository.checkout(origin.shas[0]) as directory:
        assert (directory / "n.txt").read_text() == "0"


def test_submodules_come_at_their_pinned_commit_or_are_refused(project, origin, tmp_path):
    project.run_git("submodule", "add", origin.root.as_uri(), "lib")
    project.run_git("-C", "lib", "checkout", origin.shas[2])
    sha = project.commit({})
    project.run_git("-C", "lib", "checkout", origin.shas[0])
    assert project.repository.read(sha, "lib/n.txt") == b"2"
    with project.repository.checkout(sha) as directory:
        assert (directory / "lib/n.txt").read_text() == "2"
    bare = Scratch(tmp_path / "clone", project).repository
    with pytest.raises(InvalidInputError, match="git submodule update"), bare.checkout(sha):
        pass


def test_only_abandoned_checkouts_are_removed(origin, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    script = (
        "import os, pathlib, eval_pipeline.git as git\n"
        f"with git.Repository(pathlib.Path({str(origin.root)!r})).checkout('main') as directory:\n"
        "    print(directory, end='', flush=True); os.kill(os.getpid(), 9)"
    )
    with origin.repository.checkout("main") as live:
        result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        abandoned = Path(result.stdout)
        assert (abandoned / "n.txt").exists()
        with origin.repository.checkout("v1"):
            assert not abandoned.parent.exists()
            assert (live / "n.txt").read_text() == "3"
