"""The paths, hosts and models that a member may have the server or a worker open. Administrators may open any.

A parameter is marked with `field(allowlist=…)`, and `check` reads that before anything is opened. Nobody may put a
credential into an address. That is checked here, and not by the field's type, so that stored records still load.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from django.conf import settings
from django.contrib.auth.models import User
from pydantic import BaseModel

from jobs.catalog.hub import hub_id
from jobs.errors import BadParameters
from jobs.models import AllowlistEntry
from jobs.params import is_url
from jobs.storage import uploads

_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_MAX_ENTRIES = 1_000_000
_HOST = re.compile(r"(\[(?P<six>[0-9a-f:]+)\]|(?P<name>[a-z0-9*._-]+))(:(?P<port>[0-9*]{1,5}))?")
_MODEL = re.compile(r"[\w-][\w.-]*/[\w.-]+|gs://[\w.-]+(/[\w-][\w.-]*)*/?", re.ASCII)
# Only whole names and endings, so that max_tokens, tokenizer and unnorm_key pass.
_CREDENTIAL = re.compile(
    r"key|sig|pass|pw|.*(token|secret|password|passwd|passphrase|passcode|pwd|credentials?|signature|jwt|bearer"
    r"|auth|authorization|(api|access|secret|private|auth|app|client|subscription)key)"
)
_KEY_ADVICE = (
    "Register a policy server with its API key, and with a key parameter if it wants the key in the address. "
    "Env and feature servers get the workers' ROLLYARD_ENV_KEY and ROLLYARD_FEATURE_KEY."
)


def check(user: User | None, model: type[BaseModel], values: Mapping[str, Any], *, only_paths: bool = False) -> None:
    """No user means the command line, whose user has the host's files anyway."""
    trusted = user is None or user.is_superuser
    for name, field in model.model_fields.items():
        extra, given = field.json_schema_extra, values.get(name)
        kind = extra.get("x-reaches") if isinstance(extra, dict) else None
        if not kind or given in (None, "", field.default) or (only_paths and kind not in ("dataset", "path")):
            continue
        for text in given if isinstance(given, list) else [given]:
            if isinstance(text, str) and (problem := _problem(str(kind), text.strip(), trusted=trusted)):
                raise BadParameters({name: problem})


def allow(kind: str, text: str) -> AllowlistEntry:
    pattern = text.strip()
    if not pattern.isprintable() or not 0 < len(pattern) <= 1000:
        raise BadParameters({kind: "Give one line of up to 1,000 characters."})
    if kind == AllowlistEntry.Kind.PATH and not os.path.isabs(pattern):
        raise BadParameters({kind: "Give a folder's full path, such as /data/robots."})
    if kind == AllowlistEntry.Kind.HOST and not _HOST.fullmatch(pattern := pattern.lower()):
        raise BadParameters({kind: "Give a host, such as gpu-1, *.lab.example or gpu-1:8000."})
    return AllowlistEntry.objects.get_or_create(kind=kind, pattern=pattern)[0]


def _problem(kind: str, text: str, *, trusted: bool) -> str | None:
    addresses = {"address": [text], "addresses": text.replace(",", " ").split()}.get(kind, [])
    for address in filter(is_url, addresses):
        if problem := _credential_problem(address):
            return problem
    return None if trusted else _PROBLEMS[kind](text)


def _credential_problem(address: str) -> str | None:
    """Titles, leaderboards, downloads and the API show an address to everybody."""
    try:
        parts = urlsplit(address)
    except ValueError as error:
        return f"{error}."
    if "@" in parts.netloc:
        return f"Leave credentials out of the address: every member can read it. {_KEY_ADVICE}"
    for name, _ in parse_qsl(f"{parts.query}&{parts.fragment}".replace(";", "&")):
        if _CREDENTIAL.fullmatch(re.sub(r"[^a-z]", "", name.lower())):
            return f"Leave credentials such as '{name}' out of the address: every member can read it. {_KEY_ADVICE}"
    return None


def _patterns(kind: str) -> list[str]:
    return list(AllowlistEntry.objects.filter(kind=kind).values_list("pattern", flat=True))


def _refusal(what: str, kind: str) -> str:
    allowed = ", ".join(_patterns(kind)) or "none yet"
    return f"Members may not use {what}. An administrator can allow it under Access. Allowed: {allowed}."


def _path_problem(text: str) -> str | None:
    """Gives the same answer whether or not the path exists, so that it reveals nothing."""
    if "\0" in text:
        return "Control characters are not allowed."
    if ".." in Path(text).parts:  # after a link, readers disagree on where it leads
        return "Members may not use a path with '..' in it."
    roots = [Path(os.path.realpath(each)) for each in _patterns(AllowlistEntry.Kind.PATH)]
    path = Path(os.path.realpath(os.path.abspath(os.path.expanduser(text))))
    own = [settings.ROLLYARD_HOME, Path(settings.MEDIA_ROOT).resolve()]  # keys, and files that members uploaded
    for each in _with_links(path):
        if not any(map(each.is_relative_to, roots)):
            what = "that path" if each == path else "a path that a link in it leads to"
            return _refusal(what, AllowlistEntry.Kind.PATH)
        if any(each.is_relative_to(folder) or folder.is_relative_to(each) for folder in own):
            return "Members may not use Rollyard's own folders, or one that holds them."
    return None


def _with_links(path: Path) -> Iterator[Path]:
    """Yields the path, and the target of each link below it. Each is yielded before it is searched."""
    waiting, seen, entries = [path], {path}, 0
    while waiting:
        yield (top := waiting.pop())
        for folder, folders, files in os.walk(top):
            if (entries := entries + len(folders) + len(files)) > _MAX_ENTRIES:
                raise BadParameters({"path": f"It holds more than {_MAX_ENTRIES:,} files. Name a folder within it."})
            links = [entry for name in (*folders, *files) if (entry := Path(folder, name)).is_symlink()]
            waiting += (new := {Path(os.path.realpath(link)) for link in links} - seen)
            seen |= new


def _dataset_problem(text: str) -> str | None:
    """Datasets are only read, so uploads and the Hugging Face Hub are open to all."""
    if "\0" not in text and (hub_id(text) or uploads.holds(text) or uploads.from_elsewhere(text)):
        return None
    return _path_problem(text)


def _address_problem(*texts: str) -> str | None:
    patterns = [_HOST.fullmatch(each) for each in _patterns(AllowlistEntry.Kind.HOST)]
    for address in filter(is_url, texts):
        try:
            parts = urlsplit(address)
            host, port = parts.hostname or "", parts.port or (443 if parts.scheme in ("wss", "https") else 80)
        except ValueError as error:
            return f"{error}."
        if "\\" in parts.netloc:
            return "A host's name has no backslash."
        local = host in _LOOPBACK and not settings.PUBLIC_URL
        matches = (
            _host_matches(host, each["six"] or each["name"]) and fnmatchcase(str(port), each["port"] or "*")
            for each in filter(None, patterns)
        )
        if not local and not any(matches):
            return _refusal(f"the host {host}:{port}", AllowlistEntry.Kind.HOST)
    return None


def _host_matches(host: str, pattern: str) -> bool:
    """A star stays within one label, or gpu-* would admit gpu-1.anywhere.example."""
    return pattern == "*" or (host.count(".") == pattern.count(".") and fnmatchcase(host, pattern))


def _model_problem(text: str) -> str | None:
    """Models are restricted because their files can name code to load."""
    if not _MODEL.fullmatch(text):
        return _path_problem(text) if os.path.isabs(text) else "Give a name such as owner/model, or a full path."
    allowed = any(fnmatchcase(text, each) for each in _patterns(AllowlistEntry.Kind.MODEL))
    return None if allowed else _refusal(f"the model {text}", AllowlistEntry.Kind.MODEL)


_PROBLEMS: dict[str, Callable[[str], str | None]] = {
    "path": _path_problem,
    "dataset": _dataset_problem,
    "address": _address_problem,
    "addresses": lambda text: _address_problem(*text.replace(",", " ").split()),
    "model": _model_problem,
    "module": lambda text: "Only administrators may name a package to import." if ":" in text else None,
    "code": lambda text: "Only administrators may set this, because it reaches other code unchecked.",
}
