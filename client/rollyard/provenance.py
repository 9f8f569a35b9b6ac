"""Which code made a run: its commit, its uncommitted changes, its command and its packages, without secrets."""

import copy
import json
import os
import platform
import re
import shlex
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Sequence
from functools import lru_cache
from importlib import metadata
from pathlib import Path
from typing import Any

from rollyard import repository
from rollyard.scrubbing import is_secret_name, scrub, scrub_command

__all__ = ["capture", "command_line", "describe", "diff_is_asked_for", "is_secret_name", "packages_on", "scrub"]

MAX_COMMAND_LENGTH, MAX_TEXT_LENGTH, MAX_PACKAGES = 20_000, 500, 2000
_PATIENCE_SECONDS = 15  # a network file system may never answer
_IMPORTED_AT = time.time()

_first_seen: dict[Path, dict[str, Any]] = {}


def capture(directory: str | os.PathLike[str] | None = None, *, diff: bool = False) -> dict[str, Any]:
    """Describes the running script's code, or that in `directory`, as this process loaded it. It never raises."""
    diff = diff or diff_is_asked_for()
    stack = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())]
    found: dict[str, Any] = {"command": command_line(sys.orig_argv), "python": platform.python_version()}
    unfinished = {"note": f"Its files could not be read within {_PATIENCE_SECONDS} s."}

    def look() -> None:
        try:
            found.update(_as_loaded(Path(directory or _running_script(stack) or Path.cwd()).resolve(), diff))
            unfinished.clear()
        except Exception as error:  # noqa: BLE001 (the run's page shows it)
            unfinished["note"] = _bounded(f"Its files could not be read: {type(error).__name__}: {error}")

    looking = threading.Thread(target=look, daemon=True)
    try:
        looking.start()
    except RuntimeError:  # no thread starts while Python exits
        look()
    else:
        looking.join(_PATIENCE_SECONDS)
    return copy.deepcopy(found | unfinished)


def diff_is_asked_for() -> bool:
    return os.environ.get("ROLLYARD_RECORD_DIFF", "").lower() in ("1", "true", "yes")


def describe(code: Path, *, since: float | None = None, diff: bool = False) -> dict[str, Any]:
    """The state of a script's or a folder's repository, ready to send. What is unknown is None."""
    state = repository.state_of(code, since=since, diff=diff)
    state |= {name: _bounded(state[name]) for name in ("directory", "branch", "note") if state.get(name)}
    if "changes" in state:
        state["changes"] = [_bounded(name) for name in state["changes"]]
    if "diff" in state:
        state["diff"] = _bounded(scrub(state["diff"]), repository.MAX_DIFF_LENGTH)
    if state.get("remote"):
        state["remote"] = _bounded(scrub(state["remote"]))
    return {"commit": None, "dirty": None} | state


def command_line(arguments: Sequence[str]) -> str:
    """As one would type it into a shell. The mark of a secret and a recipe's placeholder get no quotes."""
    words = scrub_command(arguments)
    bare = [re.sub(r"\*\*\*|\{\w+\}", "x", word) for word in words]
    quoted = (
        word if shlex.quote(plain) == plain else shlex.quote(word) for word, plain in zip(words, bare, strict=True)
    )
    return _bounded(" ".join(quoted), MAX_COMMAND_LENGTH)


def packages_on(path: Sequence[str]) -> dict[str, str]:
    """Name → version, for a `sys.path`. It reads them again only if one of those folders has changed."""
    return dict(_packages(tuple((each, os.stat(each).st_mtime_ns) for each in path if os.path.isdir(each))))


@lru_cache(maxsize=16)
def _packages(folders: tuple[tuple[str, int], ...]) -> dict[str, str]:
    found: dict[str, str] = {}
    for package in metadata.distributions(path=[folder for folder, _ in folders]):
        try:
            name, version = _name_and_version(package)
        except (OSError, ValueError, KeyError, TypeError):  # pip leaves such folders when it is interrupted
            continue
        found.setdefault(_bounded(name), _bounded(version))  # Python imports the first, too
    return dict(sorted(found.items())[:MAX_PACKAGES])


def _name_and_version(package: metadata.Distribution) -> tuple[str, str]:
    """`package.version` would parse the whole README, which takes ten times as long."""
    text = package.read_text("METADATA") or package.read_text("PKG-INFO") or ""
    header = dict(reversed(re.findall(r"^(Name|Version): *(\S+)", text.partition("\n\n")[0], re.MULTILINE)))
    name, version = re.sub(r"[-_.]+", "-", header["Name"]).lower(), header["Version"]
    if direct := package.read_text("direct_url.json"):
        origin = json.loads(direct)
        address = scrub(origin["url"])
        if "vcs_info" in origin:
            address = f"{origin['vcs_info']['vcs']}+{address}@{origin['vcs_info']['commit_id']}"
        version += f" @ {address}"
    return name, version


def _as_loaded(code: Path, diff: bool) -> dict[str, Any]:
    """A script keeps the code that it began with. A notebook may have loaded some of what has changed since."""
    first = _first_seen.get(code)
    if first is None or _is_interactive() or (diff and first["dirty"] and "diff" not in first):
        now = describe(code, since=_process_start(), diff=diff)
        if first is None:
            first = _first_seen[code] = now | {"packages": packages_on([each or "." for each in sys.path])}
        elif _is_interactive() and any(now.get(key) != first.get(key) for key in ("commit", "dirty", "changes")):
            changes = list(dict.fromkeys([*first.get("changes", ()), *now.get("changes", ())]))
            first |= {"dirty": first["dirty"] or now["dirty"] or None, "changes": changes[: repository.MAX_CHANGES]}
            first["note"] = "The files changed while Python was running, and it may have loaded them again."
        if now["commit"] == first["commit"]:
            first |= {key: value for key, value in now.items() if key.startswith("diff")}
    return {key: value for key, value in first.items() if diff or not key.startswith("diff")}


def _is_interactive() -> bool:
    return "ipykernel" in sys.modules or hasattr(sys, "ps1")


def _running_script(stack: Sequence[str]) -> Path | None:
    """Under a launcher such as submitit or pytest, it is the outermost of the user's own files that led here."""
    if _is_interactive():
        return None
    installed = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parent)
    for name in [getattr(sys.modules.get("__main__"), "__file__", None) or "", *reversed(stack)]:
        file = Path(name).resolve()
        ours = {"site-packages", "dist-packages"}.isdisjoint(file.parts) and not any(
            map(file.is_relative_to, installed)
        )
        if ours and file.suffix == ".py" and file.is_file():
            return file
    return None


def _process_start() -> float:
    """The first capture may come days after the script was loaded. Only Linux says when that was."""
    if sys.platform != "linux" or not os.path.exists("/proc/self/stat"):
        return _IMPORTED_AT
    ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])  # since the machine started
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return min(time.time() - age + 0.05, _IMPORTED_AT)  # ticks are rounded down


def _bounded(text: str, length: int = MAX_TEXT_LENGTH) -> str:
    """A file's name or an argument may hold bytes that are no text."""
    text = text.encode(errors="replace").decode()
    return text if len(text) <= length else f"{text[: length - 1]}…"
