"""Uploads a checkpoint in parts. The server knows how far each file has come, so any later call goes on from there."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from rollyard import provenance
from rollyard.dashboard import Dashboard
from rollyard.errors import RollyardError
from rollyard.lfs import pointer_problem

Progress = Callable[[int, int], object]  # gets the bytes that the server has, and the bytes in all

_CHECK = "trainings/checkpoints/check"
_POLL_SECONDS = 1.0
_SHOWN_LENGTH = 100
_ROUNDS = 3  # a file that arrives damaged is sent again, but not for ever


def check_checkpoint(
    site: Dashboard, /, *, recipe: str | None, validate_on: str | Sequence[str], **evaluate_params: Any
) -> None:
    """Raises RollyardError if `upload_checkpoint` would refuse these settings. It uploads nothing."""
    site.post(_CHECK, _evaluation(recipe, validate_on, evaluate_params))


def upload_checkpoint(
    site: Dashboard,
    run_id: int,
    path: str | os.PathLike[str],
    *,
    step: int,
    recipe: str | None = None,
    validate_on: str | Sequence[str] = (),
    key: str,
    saved_as: str | None = None,
    progress: Progress | None = None,
    **evaluate_params: Any,
) -> dict[str, Any]:
    """Blocks until a file or a folder is a checkpoint of the run. All calls with one `key` make one checkpoint.

    Pages show `saved_as` in place of the path's own name.
    Returns the checkpoint as the API lists it, with `validations` (the ids of those runs) and `warnings`.
    Raises Unreachable if it is worth calling again, and RollyardError if it is not.
    """
    path, route = Path(os.path.abspath(path)), f"trainings/{run_id}/checkpoints"
    try:
        files = _files_within(path, site.post(_CHECK))
        manifest = [_described(name, file) for name, file in files.items()]
        body = {"key": key, "step": step, "files": manifest, "is_folder": path.is_dir()}
        body["saved_as"] = _shown((saved_as or path.name) + ("/" if path.is_dir() else ""))
        upload = site.post(route, body | _evaluation(recipe, validate_on, evaluate_params))
        route += f"/uploads/{upload['id']}"
        for _ in range(_ROUNDS):
            _send_the_rest(site, route, upload, list(files.values()), [each["bytes"] for each in manifest], progress)
            if checkpoint := (upload := _finished(site, route, bool(validate_on)))["checkpoint"]:
                return checkpoint
    except OSError as error:
        raise RollyardError(f"Cannot read the checkpoint {path}: {error}") from error
    damaged = [each["name"] for each, got in zip(manifest, upload["received"], strict=True) if got < each["bytes"]]
    raise RollyardError(f"The checkpoint {path} changed while it was uploaded: {', '.join(damaged[:5])} differs.")


def _shown(name: str) -> str:
    """As one short line, since an odd name must not cost the upload."""
    name = "".join(each if each.isprintable() else "?" for each in name)
    return name if len(name) <= _SHOWN_LENGTH else f"…{name[1 - _SHOWN_LENGTH :]}"


def _evaluation(recipe: str | None, validate_on: str | Sequence[str], params: dict[str, Any]) -> dict[str, Any]:
    benchmarks = [validate_on] if isinstance(validate_on, str) else list(validate_on or ())
    return {"recipe": recipe, "validate_on": benchmarks, "params": params}


def _files_within(path: Path, limits: dict[str, int]) -> dict[str, Path]:
    """Maps each file's name in the checkpoint to its path. What is too large is refused before any of it is read."""
    files, size = {}, 0
    for file in _walk(path):
        files[file.relative_to(path).as_posix() if file != path else file.name] = file
        if problem := pointer_problem(file, file):
            raise RollyardError(problem)
        if len(files) > limits["max_files"]:
            raise RollyardError(f"{path} holds more than {limits['max_files']:,} files, the limit of a checkpoint.")
        if (size := size + file.stat().st_size) > limits["max_bytes"]:
            raise RollyardError(
                f"{path} is larger than {limits['max_bytes'] / 1e9:g} GB, the limit of a checkpoint. "
                "The server's administrator can raise it with ROLLYARD_CHECKPOINT_LIMIT_GB."
            )
    if not size:
        raise RollyardError(f"The checkpoint {path} is empty.")
    return files


def _walk(path: Path) -> Iterator[Path]:
    """A link to a file stands for that file, as in the Hugging Face cache. One to a folder could lead anywhere."""
    if path.is_dir():
        for entry in sorted(path.iterdir()):
            if entry.is_symlink() and entry.is_dir():
                raise RollyardError(f"{entry} is a link to a folder, which a checkpoint cannot hold.")
            yield from _walk(entry)
    elif path.is_file():
        yield path
    else:
        raise RollyardError(f"{path} {'is neither a file nor a folder' if path.exists() else 'does not exist'}.")


def _described(name: str, file: Path) -> dict[str, Any]:
    status = file.stat()
    version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    # A small file is quick to read, and could be rewritten within one tick of the file system's clock.
    digest = _remembered_sha256(file, version) if status.st_size > 2**26 else _sha256(file)
    return {"name": name, "bytes": status.st_size, "sha256": digest}


@lru_cache(maxsize=1024)
def _remembered_sha256(file: Path, version: tuple[int, ...]) -> str:
    """So that an attempt after a lost connection does not read gigabytes again."""
    return _sha256(file)


def _sha256(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as opened:
        while block := opened.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def _send_the_rest(
    site: Dashboard, route: str, upload: dict[str, Any], files: list[Path], sizes: list[int], progress: Progress | None
) -> None:
    """One part at a time: this also runs while the interpreter exits, when no thread can be started."""
    arrived, total, report = sum(upload["received"]), sum(sizes), progress or (lambda *_: None)
    report(arrived, total)
    headers = {"Content-Type": "application/octet-stream"}
    for number, (file, size, start) in enumerate(zip(files, sizes, upload["received"], strict=True)):
        offset = start
        with file.open("rb") as opened:
            while offset < size:
                opened.seek(offset)
                if not (part := opened.read(min(upload["part_bytes"], size - offset))):
                    raise RollyardError(f"{file} changed while it was uploaded: it has become shorter.")
                address = f"/api/v1/{route}/files/{number}?offset={offset}"
                offset = site.request("PUT", address, data=part, headers=headers).json()["received"]
                report(arrived + offset - start, total)
        arrived += offset - start


def _finished(site: Dashboard, route: str, makes_runs: bool) -> dict[str, Any]:
    """The server checks and stores the files in the background, which can take minutes."""
    body = {"provenance": provenance.capture()} if makes_runs else {}
    while (upload := site.post(f"{route}/finish", body))["storing"]:
        time.sleep(_POLL_SECONDS)
    return upload
