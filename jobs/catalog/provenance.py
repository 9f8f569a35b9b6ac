"""Which code made a run: checks what a client sends, stores each distinct entry, and reads them back."""

import hashlib
import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictBool

from jobs.errors import within
from jobs.models import Provenance, Run
from jobs.params import validate
from rollyard.provenance import MAX_COMMAND_LENGTH, MAX_PACKAGES, MAX_TEXT_LENGTH
from rollyard.repository import MAX_CHANGES, MAX_DIFF_LENGTH

Role = Provenance.Role

_LONG = {"packages", "diff"}
_SHORT_COMMIT = 10
_HOSTED = re.compile(
    r"(?:(?:https|ssh)://)?(?:[\w*.-]+@)?(?P<host>github\.com|gitlab\.com|codeberg\.org)[:/]"
    r"(?P<path>\w[\w.-]*(?:/\w[\w.-]*)+?)(?:\.git)?/?",
    re.ASCII,
)
# PostgreSQL cannot store NUL, and the others could make a line show something else than it holds.
_VISIBLE = AfterValidator(lambda text: re.sub("[\0-\x08\x0b\x0e-\x1f\x7f\u202a-\u202e\u2066-\u2069]", "\ufffd", text))
_Text = Annotated[str, Field(max_length=MAX_TEXT_LENGTH), _VISIBLE]


class Entry(BaseModel):
    """What `rollyard.provenance.capture` returns. Keys that only a newer client knows are dropped."""

    model_config = ConfigDict(defer_build=True)

    commit: Annotated[str, Field(pattern=r"^[0-9a-f]{1,64}$")] | None = None
    dirty: StrictBool | None = Field(None, description="Whether the files differed from the commit. Null is unknown.")
    changes: list[_Text] = Field([], max_length=MAX_CHANGES, description="The first of the files that differed.")
    branch: _Text | None = None
    remote: _Text | None = None
    directory: _Text | None = None
    name: _Text | None = Field(None, description="Of the recipe, or Rollyard's version.")
    note: _Text | None = Field(None, description="Why the commit or `dirty` is unknown.")
    command: Annotated[str, Field(max_length=MAX_COMMAND_LENGTH), _VISIBLE] | None = None
    python: _Text | None = None
    packages: dict[_Text, _Text] = Field({}, max_length=MAX_PACKAGES)
    diff: Annotated[str, Field(max_length=MAX_DIFF_LENGTH), _VISIBLE] | None = None
    diff_is_cut: StrictBool = False


class Recorded(Entry):
    role: Role
    recorded_at: datetime

    @property
    def short_commit(self) -> str:
        return (self.commit or "")[:_SHORT_COMMIT]

    @property
    def commit_url(self) -> str | None:
        """Only for well-known hosts, since the remote is whatever a client sent."""
        hosted = _HOSTED.fullmatch(self.remote or "")
        return f"https://{hosted['host']}/{hosted['path']}/commit/{self.commit}" if hosted and self.commit else None

    @property
    def version(self) -> str:
        """Such as "3f2a91c07e (dirty)"."""
        if not self.commit:
            return f"{self.name} (no commit)" if self.name else "no commit"
        return self.short_commit + {True: " (dirty)", False: "", None: " (changes unknown)"}[self.dirty]

    @classmethod
    def of(cls, row: Provenance, *, details: bool = True) -> "Recorded":
        long = row.details if details else {}
        return cls.model_construct(role=Role(row.role), recorded_at=row.recorded_at, **row.summary, **long)


def checked(sent: Mapping[str, Any] | None) -> dict[str, Any]:
    """Raises BadParameters for an entry that is malformed or too large."""
    with within("provenance"):
        return validate(Entry, sent or {}).model_dump(exclude_unset=True)


def record(run: Run, role: str, entry: Mapping[str, Any] | None) -> None:
    """Adds the entry, unless it is empty or the run has an equal one. Raises BadParameters as `checked` does."""
    if not (known := {key: value for key, value in checked(entry).items() if value is not None}):
        return
    row = Provenance(
        run=run,
        role=Role(role),
        digest=hashlib.sha256(json.dumps(known, sort_keys=True).encode()).hexdigest(),
        summary={key: value for key, value in known.items() if key not in _LONG},
        details={key: value for key, value in known.items() if key in _LONG},
    )
    Provenance.objects.bulk_create([row], ignore_conflicts=True)


def of_run(run: Run, *, details: bool = True) -> list[Recorded]:
    """By role, and the oldest first."""
    rows = run.provenance.order_by("pk") if details else run.provenance.order_by("pk").defer("details")
    entries = [Recorded.of(row, details=details) for row in rows]
    return sorted(entries, key=lambda entry: list(Role).index(entry.role))
