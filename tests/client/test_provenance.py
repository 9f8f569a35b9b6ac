"""What a script records of its own code, checked against git itself."""

import json
import os
import subprocess
import sys
import time
from importlib import metadata

import pytest

from jobs.catalog.provenance import checked
from rollyard import provenance, repository
from tests import ROOT
from tests.support.repositories import commit, git, write

SCRIPT = """import json, sys
from rollyard.provenance import capture
print("null", flush=True)
for line in sys.stdin:
    print(json.dumps(capture()), flush=True)
"""
EARLIER = {"GIT_COMMITTER_DATE": "2020-01-01T00:00:00Z"}


def started(*arguments, cwd):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "client"), "LAB_SETTING": "never-recorded"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen([sys.executable, *arguments], cwd=cwd, env=environment, **pipes)
    assert process.stdout.readline() == "null\n"
    return process


def captured(process):
    print(file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def later():
    return {"GIT_COMMITTER_DATE": f"{int(time.time()) + 60} +0000"}


def state(folder, **options):
    found = provenance.describe(folder, **options)
    return found["commit"], found["dirty"]


def test_a_script_records_its_own_repository_as_it_loaded_it(tmp_path):
    first = commit(lab := tmp_path / "lab", {"scripts/train.py": SCRIPT}, **EARLIER)
    git(lab, "remote", "add", "origin", "https://me:hunter2@github.com/lab/policy.git")
    commit(elsewhere := tmp_path / "elsewhere", {"other.py": ""})
    arguments = [lab / "scripts/train.py", "--token", "hunter2", "--max-tokens", "5"]
    with started(*arguments, cwd=elsewhere) as early, started(*arguments, cwd=elsewhere) as late:
        entry = captured(early)
        commit(lab, {"model.py": ""}, **later())
        assert captured(early) == entry
        assert [captured(late)[key] for key in ("commit", "dirty")] == [first, None]
    assert (entry["commit"], entry["dirty"], entry["branch"], entry["directory"]) == (first, False, "main", str(lab))
    assert entry["command"].endswith("scripts/train.py --token *** --max-tokens 5")
    assert entry["remote"] == "https://***@github.com/lab/policy.git"
    assert entry["packages"]["numpy"] == metadata.version("numpy")
    assert "hunter2" not in (text := json.dumps(entry)) and "never-recorded" not in text and "diff" not in entry
    assert checked(entry) == entry


def test_a_password_that_is_longer_than_a_recorded_text_is_hidden(tmp_path):
    commit(tmp_path)
    git(tmp_path, "remote", "add", "origin", f"https://me:{'x' * provenance.MAX_TEXT_LENGTH}@host/lab.git")
    assert provenance.describe(tmp_path)["remote"] == "https://***@host/lab.git"


def test_changes_that_were_committed_after_the_start_were_dirty(tmp_path):
    first = commit(tmp_path, {"train.py": "a"}, **EARLIER)
    write(tmp_path, {"train.py": "b"})
    commit(tmp_path, **later())
    assert state(tmp_path, since=time.time() + 1) == (first, True)


def test_a_notebook_uses_its_working_directory_and_notices_edits(tmp_path):
    first = commit(tmp_path, {"model.py": "a"}, **EARLIER)
    with started("-c", f"import sys; sys.modules['ipykernel'] = sys\n{SCRIPT}", cwd=tmp_path) as kernel:
        before = captured(kernel)
        write(tmp_path, {"model.py": "b"})
        after = captured(kernel)
    assert [(each["commit"], each["dirty"]) for each in (before, after)] == [(first, False), (first, True)]


def test_under_a_launcher_it_finds_the_users_own_file(tmp_path):
    first = commit(lab := tmp_path / "lab", {"train.py": SCRIPT}, **EARLIER)
    write(tmp_path, {"site-packages/launcher.py": f"import sys; sys.path.append({str(lab)!r}); import train"})
    with started("-B", "site-packages/launcher.py", cwd=tmp_path) as process:
        assert captured(process)["commit"] == first


@pytest.mark.parametrize(
    ("name", "dirty"),
    [
        *((name, True) for name in ("train.py", "new.py", "models/deep/gru.py", "conf/new.yaml", "odd name é.py")),
        *((name, False) for name in ("ckpt.pt", "slurm-1.out", "outputs/1/.hydra/config.yaml", "ignored/a.py")),
        *((name, False) for name in ("env/lib/site-packages/a.py", "wandb/run/files/code/train.py")),
    ],
)
def test_only_code_and_settings_make_a_tree_dirty(tmp_path, name, dirty):
    commit(tmp_path, {"train.py": "", "conf/old.yaml": "", ".gitignore": "ignored/"})
    write(tmp_path, {name: "changed"})
    found = provenance.describe(tmp_path / "train.py")
    assert (found["dirty"], found["changes"]) == (dirty, [name] if dirty else [])
    if name.startswith("ignored"):
        assert provenance.describe(tmp_path / name)["dirty"]


def test_every_state_of_a_repository(tmp_path, monkeypatch):
    (lab := tmp_path / "lab").mkdir()
    assert state(lab) == (None, None) and "not in a git repository" in provenance.describe(lab)["note"]
    git(lab, "init", "--quiet")
    assert state(lab) == (None, True)
    first, second = commit(lab, {"a.py": "1"}), commit(lab, {"a.py": "2"})
    git(lab, "worktree", "add", "--quiet", "-b", "side", tree := tmp_path / "tree", first)
    git(lab, "worktree", "add", "--quiet", "--detach", detached := tmp_path / "detached", first)
    git(lab, "pack-refs", "--all")
    third = commit(tree, {"a.py": "3"})
    monkeypatch.setenv("GIT_DIR", str(lab / ".git"))
    assert [state(each) for each in (lab, tree, detached)] == [(second, False), (third, False), (first, False)]
    monkeypatch.setenv("PATH", "")
    assert [state(each) for each in (lab, tree, detached)] == [(second, None), (third, None), (first, None)]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
def test_another_users_repository_is_read_only_if_the_script_is_theirs_too(tmp_path):
    first = commit(tmp_path, {"train.py": ""})
    subprocess.run(["chown", "-R", "12345", tmp_path], check=True)
    assert state(tmp_path / "train.py") == (first, False)
    os.chown(tmp_path / "train.py", 0, 0)
    assert state(tmp_path / "train.py") == (first, None)
    assert "dubious ownership" in provenance.describe(tmp_path / "train.py")["note"]


def test_a_git_that_hangs_and_a_missing_folder_are_noted(tmp_path, monkeypatch):
    first = commit(lab := tmp_path / "lab", {"a.py": ""})
    assert "could not be read" in provenance.capture(lab / "gone")["note"]
    write(tmp_path, {"git": "#!/bin/sh\nexec sleep 60"})
    (tmp_path / "git").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(repository, "_GIT_SECONDS", 0.1)
    entry = provenance.capture(lab)
    assert (entry["commit"], entry["dirty"]) == (first, None) and "did not answer" in entry["note"]


def test_a_diff_is_recorded_only_when_asked_for_and_restores_the_files(tmp_path, monkeypatch):
    commit(lab := tmp_path / "lab", {"a.py": "lr = 1\n"}, **EARLIER)
    write(lab, files := {"a.py": "lr = 2\n", "new/b.py": "depth = 3\n"})
    assert "diff" not in provenance.capture(lab)
    monkeypatch.setenv("ROLLYARD_RECORD_DIFF", "1")
    write(tmp_path, {"changes.patch": provenance.capture(lab)["diff"]})
    git(tmp_path, "clone", "--quiet", lab, clone := tmp_path / "clone")
    git(clone, "apply", tmp_path / "changes.patch")
    assert {name: (clone / name).read_text() for name in files} == files

    write(lab, {"a.py": "password='hunter2'\n" + "é = 1\n" * 100_000})
    large = checked(provenance.describe(lab, diff=True))
    assert large["diff_is_cut"] and "+password='***'" in large["diff"]


def test_a_package_from_an_address_names_its_commit_and_no_password(tmp_path):
    origin = {"url": "https://me:hunter2@host/lab.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
    files = {"METADATA": "Name: Lab_Tools\nVersion: 1.0\n\nVersion: 9", "direct_url.json": json.dumps(origin)}
    write(tmp_path / "lab_tools-1.0.dist-info", files)
    (tmp_path / "~broken-1.dist-info").mkdir()
    assert provenance.packages_on([str(tmp_path)]) == {"lab-tools": "1.0 @ git+https://***@host/lab.git@abc"}
    write(tmp_path / "more-2.dist-info", {"METADATA": "Name: more\nVersion: 2\n"})
    assert provenance.packages_on([str(tmp_path)])["more"] == "2"
