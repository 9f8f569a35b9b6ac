"""Reads the administrator's slurm.toml."""

import datetime
import hashlib
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Self

from django.conf import settings
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from jobs.errors import BadParameters, Unhealthy, within
from jobs.params import NOT_A_FLAG, Params, validate
from rollyard import invisible
from rollyard.lfs import pointer_problem

_TIME = re.compile(r"(?:(\d{1,3})-)?(\d{1,4}):([0-5]\d):([0-5]\d)", re.ASCII)
_USUAL_SAVE_SECONDS = 120
# sbatch's options that have a key of their own, or with which a job would be no longer one worker that we can find.
_HAVE_KEYS = {"partition", "account", "qos", "constraint", "time", "mem", "cpus-per-task", "gpus"}
_GPU_OPTIONS = {"gres", "gpus-per-node", "gpus-per-task", "gpus-per-socket"}
_OURS = {
    *("job-name", "output", "error", "signal", "export", "export-file", "requeue", "wrap", "parsable", "quiet"),
    *("array", "nodes", "ntasks", "ntasks-per-node", "clusters", "wait", "test-only", "time-min"),
}


def _seconds(value: Any) -> int:
    """Slurm reads 12:00 as twelve minutes, and 12 likewise, so only the forms that cannot be misread are taken."""
    text = value.isoformat() if isinstance(value, datetime.time) else value
    if not isinstance(text, str) or not (found := _TIME.fullmatch(text.strip())):
        raise ValueError('Write hours, minutes and seconds, as in "04:00:00", or "2-00:00:00" for two days')
    days, hours, minutes, seconds = (int(each or 0) for each in found.groups())
    if not (total := 1440 * days + 60 * hours + minutes + (seconds > 0)):  # Slurm counts whole minutes
        raise ValueError("A job needs a time limit")
    return 60 * total


def _word(text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError(f"Use only ASCII letters, digits and punctuation, with no spaces, and not {text!a}")
    return text


def _memory(value: Any) -> str:
    if not (found := re.fullmatch(r"([1-9][0-9]*) ?([MGT])I?B?", str(value).strip().upper())):
        raise ValueError('Write a whole number with M, G or T, as in "64G"')
    return found[1] + found[2]


def _option(text: str) -> str:
    if not (found := re.fullmatch(r"--([a-z][a-z-]*)(=[ -~]*)?", text)):
        raise ValueError(f'Write each option in its long form, as in "--exclude=node7", and not {text!a}')
    for name in (*_HAVE_KEYS, *_GPU_OPTIONS, *_OURS):
        if name.startswith(found[1]):  # sbatch takes abbreviations
            why = "Rollyard sets or excludes it" if name in _OURS else "the pool has a key for it"
            raise ValueError(f"Leave out --{found[1]}, since {why}")
    return text


def _lines(value: Any) -> Any:
    return value.splitlines() if isinstance(value, str) else value


Word = Annotated[str, Field(max_length=500), AfterValidator(_word)]
Seconds = Annotated[int, Field(ge=1, le=65535), NOT_A_FLAG]  # the most that sbatch's --signal takes


class Pool(Params):
    partition: Word | None = None
    account: Word | None = None
    qos: Word | None = None
    constraint: Word | None = None
    gpus: Annotated[int, Field(ge=0, le=64), NOT_A_FLAG]
    gpu_type: Word | None = None
    gpu_memory: Annotated[float, Field(gt=0, le=4096), NOT_A_FLAG] | None = None  # GB on each
    cpus: Annotated[int, Field(ge=1, le=1024), NOT_A_FLAG] | None = None
    memory: Annotated[str, BeforeValidator(_memory)] | None = None
    time: Annotated[int, BeforeValidator(_seconds)]
    max_jobs: Annotated[int, Field(ge=1, le=1000), NOT_A_FLAG]
    slots: Annotated[int, Field(ge=1, le=256), NOT_A_FLAG] | None = None
    items_per_slot: Annotated[int, Field(ge=1, le=10**6), NOT_A_FLAG] = 10
    idle_seconds: Seconds = 60
    save_seconds: Seconds | None = None
    setup: Annotated[list[str], BeforeValidator(_lines)] = Field(default_factory=list)
    options: list[Annotated[str, AfterValidator(_option)]] = Field(default_factory=list)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not self.gpus and (self.gpu_type or self.gpu_memory):
            raise ValueError("A pool with gpus = 0 has no gpu_type or gpu_memory")
        self.cpus = self.cpus or 4 * max(1, self.gpus)
        # A slot keeps a simulator and a policy busy. Trainings leave one slot to the rest.
        self.slots = self.slots or min(256, max(self.cpus // 2, self.gpus + 1))
        self.save_seconds = self.save_seconds or min(_USUAL_SAVE_SECONDS, self.time // 4)
        if 2 * self.save_seconds > self.time:
            raise ValueError("save_seconds must be at most half of the time limit, since no work is done in them")
        return self

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()

    def sbatch_options(self) -> list[str]:
        values = {
            **self.model_dump(include={"partition", "account", "qos", "constraint"}),
            "gres": ":".join(filter(None, ["gpu", self.gpu_type, str(self.gpus)])) if self.gpus else None,
            "cpus-per-task": self.cpus,
            "mem": self.memory,
            "time": self.time // 60,
            "signal": f"B:TERM@{self.save_seconds}",
        }
        return [*self.options, *(f"--{name}={value}" for name, value in values.items() if value is not None)]


def home_file() -> Path:
    return settings.ROLLYARD_HOME / "slurm.toml"


def home_has_pools() -> bool:
    """Whether its workers are meant to come from `rollyard slurm`."""
    try:
        return home_file().exists() and bool(load(home_file()))
    except BadParameters:
        return True  # that command then says what is wrong


def check_home() -> str:
    """For `rollyard doctor`."""
    try:
        pools = load(home_file())
    except BadParameters as error:
        raise Unhealthy(f"{error}\nCorrect {home_file()}.") from error
    return f"pools: {', '.join(pools) or 'none'}; `rollyard slurm --check` asks Slurm about them"


def load(path: Path) -> dict[str, Pool]:
    """Raises BadParameters, which names every faulty key of the first faulty pool."""
    try:
        if problem := pointer_problem(path, path):
            raise ValueError(problem)
        tables = tomllib.loads(invisible.plain_outside_quotes(path.read_text("utf-8-sig")))
    except (OSError, ValueError, RecursionError) as error:
        raise BadParameters({"file": f"Cannot read {path}: {error}. docs/slurm.md has an example."}) from error
    entries = tables.pop("pools", None)
    if tables or not isinstance(entries, dict) or not all(type(e) is dict for e in entries.values()):
        stray = f", and not {next(iter(tables))!a}" if tables else ""
        raise BadParameters({"file": f"{path} must hold one or more tables such as [pools.a100]{stray}."})
    pools = {}
    for name, values in entries.items():
        if not re.fullmatch(r"[\w-]{1,40}", name, re.ASCII):
            raise BadParameters({"pools": f"A name has up to 40 letters, digits and dashes, unlike {name!a}."})
        with within(f"pools.{name}"):
            pools[name] = validate(Pool, values)
    return pools
