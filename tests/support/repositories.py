"""Small git repositories."""

import os
import subprocess

_WHO = {"NAME": "Test", "EMAIL": "test@example.org"}


def git(folder, *arguments, **variables):
    people = {f"GIT_{role}_{key}": value for role in ("AUTHOR", "COMMITTER") for key, value in _WHO.items()}
    environment = os.environ | people | {"GIT_CONFIG_GLOBAL": os.devnull} | variables
    return subprocess.check_output(["git", "-C", folder, *arguments], env=environment, text=True).strip()


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def commit(folder, files=None, **variables):
    """Makes the repository if need be, commits everything, and returns the commit."""
    write(folder, files or {})
    git(folder, "init", "--quiet", "--initial-branch=main")
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--allow-empty", "--message=Work", **variables)
    return git(folder, "rev-parse", "HEAD")
