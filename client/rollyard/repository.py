"""What git says of the code in a folder. Nothing here writes to the repository or uses the network."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

MAX_DIFF_LENGTH, MAX_CHANGES = 200_000, 30

_GIT_SECONDS = 5
# An untracked file is a change if it is source code, or if it is a setting in a folder that git knows.
# Settings in other folders are what Hydra and W&B write for each run.
_SOURCE = (".py", ".pyx", ".ipynb", ".c", ".cc", ".cpp", ".cu", ".h", ".hpp", ".rs")
_SETTINGS = (".yaml", ".yml", ".toml", ".gin", ".cfg", ".ini", ".xml", ".urdf", ".sh", ".sbatch")
_NOT_OURS = {"site-packages", ".venv", "venv", "node_modules", ".ipynb_checkpoints", "wandb", "mlruns"}
# A git hook exports these, and they would name another repository.
_REDIRECTING = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")
_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class GitFailed(Exception):
    """Its message is a whole sentence."""


def state_of(code: Path, *, since: float | None = None, diff: bool = False) -> dict[str, Any]:
    """The repository of a script or a folder. With `since`, the commit is the one that was checked out at that time."""
    root = next((folder for folder in (code, *code.parents) if os.path.exists(folder / ".git")), None)
    if root is None:
        return {"directory": str(code if code.is_dir() else code.parent), "note": "It is not in a git repository."}
    state: dict[str, Any] = {"directory": str(root), "commit": _head_in_files(root)}
    try:
        for found in _Repository(root, code).facts(since, diff):
            state |= found
    except GitFailed as error:
        state["note"] = str(error)
    return state


class _Repository:
    def __init__(self, root: Path, code: Path) -> None:
        self._root, self._code = root, code
        self._command = ["git", "--no-optional-locks", "--literal-pathspecs", "-c", "core.fsmonitor=false"]
        # Git distrusts another user's repository, such as one mounted into a container, since its settings can run
        # programs. That is no new risk if this is the user whose code is being run.
        if (root / ".git").lstat().st_uid == code.stat().st_uid:
            self._command += ["-c", f"safe.directory={root}"]

    def facts(self, since: float | None, diff: bool) -> Iterator[dict[str, Any]]:
        """The quick ones come first, so that they are kept if the search for changes takes too long."""
        branch = self._git("branch", "--show-current").strip()
        remotes = dict(re.findall(r"^(\S+)\t(.*) \(fetch\)", self._git("remote", "--verbose"), re.MULTILINE))
        head = self._commit("HEAD")
        commit = (head and since and self._commit(f"HEAD@{{{int(since)} +0000}}")) or head
        yield {"commit": commit, "remote": remotes.get("origin") or next(iter(remotes.values()), None)}
        if commit == head:
            yield {"branch": branch or None}
        tracked, untracked = self._changes()
        if commit is None:
            yield {"dirty": True, "note": "The repository has no commit yet."}
        elif commit == head:
            yield {"dirty": bool(tracked or untracked), "changes": [*tracked, *untracked][:MAX_CHANGES]}
        else:
            yield self._before_head_moved(commit, since or 0, [*tracked, *untracked])
        if diff and commit and (tracked or untracked or commit != head):
            yield self._diff(commit, untracked)

    def _before_head_moved(self, commit: str, since: float, uncommitted: list[str]) -> dict[str, Any]:
        """A file that differs from the commit, and has not been written since, differed when the process began."""
        differing = dict.fromkeys([*self._names("diff-tree", "-r", "--name-only", commit, "HEAD"), *uncommitted])
        files = {name: self._root / name for name in differing}
        if older := [name for name, file in files.items() if file.exists() and file.stat().st_ctime < since]:
            return {"dirty": True, "changes": older[:MAX_CHANGES]}
        return {"note": "This commit was checked out when the process began. The files have changed since."}

    def _changes(self) -> tuple[list[str], list[str]]:
        """The tracked files that differ from HEAD, and the untracked ones that count."""
        lines = self._names("status", "--porcelain", "--no-renames", "--ignore-submodules=untracked", "-unormal")
        tracked = [line[3:] for line in lines if not line.startswith("??")]
        unknown = [line[3:] for line in lines if line.startswith("??")]
        untracked = [name for name in unknown if name.endswith(_SOURCE + _SETTINGS)]
        if folders := [name for name in unknown if name.endswith("/") and self._may_hold_source(name)]:
            inside = self._names("ls-files", "--others", "--exclude-standard", "--", *folders[:1000])
            untracked += [name for name in inside if name.endswith(_SOURCE) and _NOT_OURS.isdisjoint(name.split("/"))]
        script = str(self._code.relative_to(self._root))
        if script not in (*tracked, *untracked, ".") and not self._names("ls-files", "--", script):
            untracked.append(script)  # git ignores it, so no commit holds it
        return tracked, untracked

    def _may_hold_source(self, folder: str) -> bool:
        is_environment = any(os.path.exists(self._root / folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))
        return not is_environment and _NOT_OURS.isdisjoint(folder.split("/"))

    def _diff(self, commit: str, untracked: list[str]) -> dict[str, Any]:
        plain, limit = ("--patch", "--no-color", "--no-ext-diff", "--no-textconv"), MAX_DIFF_LENGTH + 1
        text = self._git("diff-index", *plain, commit, "--", limit=limit)
        for name in untracked[:MAX_CHANGES]:
            if len(text) < limit and (self._root / name).is_file():
                text += self._git("diff", "--no-index", *plain, "--", os.devnull, name, limit=limit)
        if len(text.encode()) < limit and len(untracked) <= MAX_CHANGES:
            return {"diff": text}
        return {"diff": text[: text.rfind("\n", 0, MAX_DIFF_LENGTH) + 1], "diff_is_cut": True}

    def _commit(self, revision: str) -> str | None:
        return self._git("rev-parse", "--verify", "--quiet", revision, highest_status=128).strip() or None

    def _names(self, command: str, *arguments: str) -> list[str]:
        return self._git(command, "-z", *arguments).split("\0")[:-1]

    def _git(self, *arguments: str, limit: int = -1, highest_status: int = 1) -> str:
        """Git's status 1 means "no" or "they differ", and is no failure."""
        environment = {name: value for name, value in os.environ.items() if name not in _REDIRECTING}
        with tempfile.TemporaryFile() as output:  # a diff may be larger than the memory
            try:
                done = subprocess.run(
                    [*self._command, *arguments],
                    cwd=self._root,
                    env=environment | {"GIT_NO_LAZY_FETCH": "1", "GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.PIPE,
                    timeout=_GIT_SECONDS,
                    check=False,
                )
            except FileNotFoundError:
                raise GitFailed("Git is not installed there.") from None
            except subprocess.TimeoutExpired:
                raise GitFailed(f"Git did not answer within {_GIT_SECONDS} s.") from None
            if not 0 <= done.returncode <= highest_status:
                cause = done.stderr.decode(errors="replace").partition("\n")[0].removeprefix("fatal: ")
                raise GitFailed(f"Git failed: {cause.rstrip('.') or f'status {done.returncode}'}.")
            output.seek(0)
            return output.read(limit).decode(errors="replace")


def _head_in_files(root: Path) -> str | None:
    """Reads the commit without git, which many containers lack. In a worktree, `.git` names the real folder."""
    with suppress(OSError, ValueError):  # git is asked next, and says what is wrong
        own = root / ".git"
        if own.is_file():
            own = root / own.read_text().removeprefix("gitdir:").strip()
        shared = own / (own / "commondir").read_text().strip() if (own / "commondir").is_file() else own
        head = (own / "HEAD").read_text().strip()
        if (reference := head.removeprefix("ref: ")) != head:
            if (shared / reference).is_file():
                head = (shared / reference).read_text().strip()
            else:
                packed = (line.partition(" ") for line in (shared / "packed-refs").read_text().splitlines())
                head = next((commit for commit, _, name in packed if name == reference), "")
        if _COMMIT.fullmatch(head):
            return head
    return None
