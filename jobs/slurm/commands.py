"""Calls Slurm's own commands.

submitit would add nothing to these few calls. It passes work as pickles, and learns a job's state from sacct, which
needs an accounting database, where we need squeue's reason for waiting.
"""

import os
import re
import subprocess
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

ENDED = {
    "COMPLETED",
    "CANCELLED",
    "FAILED",
    "TIMEOUT",
    "PREEMPTED",
    "NODE_FAIL",
    "BOOT_FAIL",
    "DEADLINE",
    "OUT_OF_MEMORY",
}
_TIMEOUT_SECONDS = 60
# Slurm stores sbatch's environment, so it gets no more than this. SQUEUE_STATES and the like would hide jobs from us.
_VARIABLES = (
    *("PATH", "HOME", "USER", "LOGNAME", "LD_LIBRARY_PATH", "KRB5CCNAME", "SLURM_CONF", "SLURM_CONF_SERVER"),
    *("SBATCH_ACCOUNT", "SBATCH_PARTITION", "SBATCH_QOS", "SBATCH_RESERVATION"),
    "BASH_FUNC_*",  # such as `module`
)
_EVERY_JOB = ("--nodes=1", "--ntasks=1", "--no-requeue", "--export=ALL")


class SlurmFailed(RuntimeError):
    """A command was refused, or got no answer. In the second case it may still have had its effect."""


class Listed(NamedTuple):
    slurm_id: str
    name: str
    state: str
    node: str
    reason: str


def submit(options: Sequence[str], script: str) -> str:
    """Returns the job's id."""
    answer = _call(["sbatch", "--parsable", *options, *_EVERY_JOB], script)
    if not (found := re.search(r"^(\d+)(;\S+)?$", answer, re.MULTILINE)):  # a site's wrapper may print more
        raise SlurmFailed(f"sbatch gave no job id, but: {answer[-500:]}")
    return found[1]


def try_out(options: Sequence[str]) -> None:
    """Raises if Slurm would refuse such a job."""
    _call(["sbatch", "--test-only", *options, *_EVERY_JOB], "#!/bin/sh\n")


def jobs_named(names: Collection[str]) -> list[Listed]:
    """Slurm lists a job for some minutes after its end."""
    asked = ["--all", "--states=all", f"--name={','.join(names)}", "--format=%i|%j|%T|%N|%r"]
    rows = (line.split("|", 4) for line in _call(["squeue", "--noheader", *asked]).splitlines())
    return [Listed(*row) for row in rows if len(row) == len(Listed._fields)]


def cancel_if_pending(slurm_id: str, name: str) -> None:
    _call(["scancel", "--state=PENDING", f"--name={name}", slurm_id])


def hosts_of(partition: str | None) -> set[str]:
    return {host for host, _ in _described(partition, "%n", "--Node")}


def states_of(partition: str | None) -> dict[str, str]:
    """By partition: up, down, drain or inactive. sbatch takes jobs for one that is down."""
    return {name: state for state, name in _described(partition, "%a")}


def _described(partition: str | None, field: str, *options: str) -> list[tuple[str, str]]:
    """sinfo's rows of (field, partition) for these partitions, or else for the default one, which has a star."""
    partition = partition or os.environ.get("SBATCH_PARTITION")
    chosen = f"--partition={partition}" if partition else "--all"
    rows = map(str.split, _call(["sinfo", "--noheader", *options, f"--format={field} %P", chosen]).splitlines())
    return [(row[0], row[-1].rstrip("*")) for row in rows if row and (partition or row[-1].endswith("*"))]


def _call(command: list[str], text: str = "") -> str:
    environment = {name: os.environ[name] for name in os.environ if any(fnmatchcase(name, p) for p in _VARIABLES)}
    try:
        done = subprocess.run(
            command,
            input=text,
            env=environment,
            capture_output=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
            check=False,
            start_new_session=True,  # so that Ctrl-C lets it finish
        )
    except subprocess.TimeoutExpired as error:
        raise SlurmFailed(f"{command[0]} gave no answer in {_TIMEOUT_SECONDS} s") from error
    except OSError as error:
        raise SlurmFailed(f"Cannot start {command[0]}: {error}") from error
    if done.returncode:
        said = (done.stderr or done.stdout).strip()[-1000:]
        raise SlurmFailed(said or f"{command[0]} exited with status {done.returncode}")
    return done.stdout
