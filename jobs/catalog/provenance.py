"""Which code made a run: checks what a client sends, stores each distinct entry, and reads them back."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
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
    r"(?P<path>\w[\w.-]*(?:/\w[\w.-]*)+)",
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
    role: Role = Field(exclude=True)
    digest: str = Field(exclude=True)
    recorded_at: datetime

    @property
    def title(self) -> str:
        return f"{self.role.label} {self.name}" if self.name else self.role.label

    @property
    def package_list(self) -> list[tuple[str, str]]:
        """For templates, in which `packages.items` could name a package."""
        return sorted(self.packages.items())

    @property
    def short_commit(self) -> str:
        return (self.commit or "")[:_SHORT_COMMIT]

    @property
    def commit_url(self) -> str | None:
        """Only for well-known hosts, since the remote is whatever a client sent."""
        hosted = _HOSTED.fullmatch((self.remote or "").rstrip("/").removesuffix(".git"))
        return f"https://{hosted['host']}/{hosted['path']}/commit/{self.commit}" if hosted and self.commit else None

    @property
    def version(self) -> str:
        """Such as "3f2a91c07e (dirty)"."""
        if not self.commit:
            return "no commit"
        return self.short_commit + {True: " (dirty)", False: "", None: " (changes unknown)"}[self.dirty]

    @classmethod
    def of(cls, row: Provenance, *, details: bool = True) -> "Recorded":
        long = row.details if details else {}
        own: dict[str, Any] = {"role": Role(row.role), "digest": row.digest, "recorded_at": row.recorded_at}
        return cls.model_construct(**own, **row.summary, **long)


class ByRole(BaseModel):
    """A run's entries, as the API and downloads give them."""

    model_config = ConfigDict(defer_build=True)

    client: list[Recorded]
    environment: list[Recorded]
    recipe: list[Recorded]
    rollyard: list[Recorded]

    @classmethod
    def of(cls, entries: Sequence[Recorded]) -> "ByRole":
        return cls(**{role.value: [entry for entry in entries if entry.role == role] for role in Role})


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
    """By role, and the oldest first. Without `details`, the packages and the diff are not read."""
    return of_runs([run.pk], details=details)[run.pk]


def of_runs(run_ids: Iterable[int], *, details: bool = True) -> dict[int, list[Recorded]]:
    found: dict[int, list[Recorded]] = {run_id: [] for run_id in run_ids}
    rows = Provenance.objects.filter(run__in=list(found))
    for row in sorted(
        rows if details else rows.defer("details"), key=lambda row: (Role.values.index(row.role), row.pk)
    ):
        found[row.run_id].append(Recorded.of(row, details=details))
    return found


def as_json(run_ids: Iterable[int]) -> str:
    """Maps each run's id to its entries by role."""
    by_run = {run_id: ByRole.of(entries).model_dump(mode="json") for run_id, entries in of_runs(run_ids).items()}
    return json.dumps(by_run, indent=1, ensure_ascii=False)
