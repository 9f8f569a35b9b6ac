"""`rollyard.init`, and the run that it returns."""

import json
import os
import secrets
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rollyard import provenance
from rollyard.dashboard import dashboard
from rollyard.errors import RollyardError
from rollyard.lfs import pointer_within
from rollyard.runs import labels
from rollyard.training import cluster
from rollyard.training.background import Background, say
from rollyard.training.config import plain_config
from rollyard.training.ending import TERMINATED, failure_of, this_process
from rollyard.training.spool import Snapshot, Spool
from rollyard.training.values import ValueReader, whole_step

if TYPE_CHECKING:
    from rollyard.evaluation import Evaluation
    from rollyard.policy.instances import PolicyFactory


class TrainingRun:
    """A training's run on the dashboard. In any process but the one that logs, its methods do nothing."""

    def __init__(self, background: Background | None = None) -> None:
        self._background, self._pid = background, os.getpid()
        self._finished = self._told_that_it_finished = False
        if background:
            self._reader = ValueReader(background.complain, background.note)
            this_process.watch(self._finish)

    def __repr__(self) -> str:
        return f"<TrainingRun {self.id}>"

    def __reduce__(self) -> tuple[type["TrainingRun"], tuple[()]]:
        """A copy does nothing, such as one in a spawned data loader or in a pickled trainer."""
        return TrainingRun, ()

    def __deepcopy__(self, _: object) -> "TrainingRun":
        return self

    def __copy__(self) -> "TrainingRun":
        return self

    def __enter__(self) -> "TrainingRun":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._finish(failure_of(error))

    @property
    def id(self) -> int | None:
        """None on other ranks, and until the dashboard has been reached."""
        return self._background.spool.opening.run_id if self._background else None

    @property
    def url(self) -> str | None:
        return self._background.sender.url if self._background else None

    def log(self, values: Mapping[str, Any], step: int | None = None) -> None:
        """Adds a point to the curve of each name. It neither waits nor raises.

        The values are numbers, tensors of one number, or dicts of these, whose names are joined with a slash.
        Without `step`, they go to the latest step, or to the next if one of the names has a value there.
        """
        if background := self._logging():
            try:
                found, step = self._reader.read(values, step)
            except Exception as error:  # noqa: BLE001 (whatever the training's own objects raise)
                background.complain("reading", f"Some values could not be read, and are not logged: {error!r}")
            else:
                if found:
                    background.rows.append({"step": step, "values": found})

    def evaluate(
        self, policy: "PolicyFactory", benchmark: str, *, step: int, split: str = "validation", **more: Any
    ) -> "Evaluation | None":
        """Evaluates the policy here and now, as this run's checkpoint at `step`. `more` goes to `rollyard.evaluate`.

        Returns None, and lets the training go on, if the dashboard is away, or the evaluation is refused or fails.
        """
        from rollyard.evaluation import evaluate

        if not (background := self._logging()):
            return None
        if (whole := whole_step(step)) is None:
            background.warn(f"A checkpoint was not evaluated. A step is a whole number from 0, not {step!r}.")
            return None
        try:
            if background.confirm() and self.id:
                return evaluate(policy, benchmark, training=(self.id, whole), split=split, **more)
            problem = "The dashboard did not answer."
        except RollyardError as error:  # even a mistyped benchmark, since hours of training may lie behind it
            problem = str(error)
        background.warn(f"Step {whole:,} was not evaluated. {problem}")
        return None

    def log_checkpoint(
        self,
        path: str | os.PathLike[str],
        *,
        step: int,
        recipe: str | None = None,
        validate_on: str | Sequence[str] = (),
        **evaluate_params: Any,
    ) -> None:
        """Copies a file or a folder, and uploads that copy in the background. It never raises.

        With `recipe`, workers can evaluate it, and with `validate_on` they do so on those benchmarks' validation
        episodes. `evaluate_params` are the other parameters of those runs, such as `episodes`.
        """
        if background := self._logging():
            settings = {"recipe": recipe, "validate_on": validate_on, **evaluate_params, "key": secrets.token_hex(16)}
            if snapshot := take_snapshot(background, path, step, settings):
                background.spool.keep(snapshot)

    def finish(self, *, error: str | None = None) -> None:
        """Ends the run, once all is sent and uploaded. If the dashboard is away, the rest stays in the spool.

        The run has failed if `error` says why, and succeeded if that is "". By default, it has failed only if an
        exception is being handled, as in a `finally` block.
        """
        self._finish(failure_of(sys.exc_info()[1]) if error is None else str(error))

    def _logging(self) -> Background | None:
        if self._background is None or self._pid != os.getpid():
            return None
        if self._finished and not self._told_that_it_finished:
            self._told_that_it_finished = True
            say("This run has finished, so it takes nothing more. Call `rollyard.init` for a new one.")
        return None if self._finished or self._background.stopped else self._background

    def _finish(self, failure: str) -> None:
        if self._background is None or self._finish not in this_process.unfinished:  # a forked child has none
            return
        self._finished, terminated = True, failure == TERMINATED or this_process.terminated()
        self._background.finish(TERMINATED if terminated else failure, quickly=terminated)
        with suppress(ValueError):
            this_process.unfinished.remove(self._finish)


def take_snapshot(background: Background, path: Any, step: Any, settings: dict[str, Any]) -> Snapshot | None:
    try:
        if (whole := whole_step(step)) is None:
            raise ValueError(f"A step is a whole number from 0, not {step!r}")
        if problem := pointer_within(Path(path)):
            raise ValueError(problem.removesuffix("."))
        return background.spool.copy_checkpoint(Path(os.path.abspath(path)), _as_json(settings | {"step": whole}))
    except (OSError, TypeError, ValueError) as error:
        background.warn(f"The checkpoint {path} was not uploaded. {error}.")
        return None


def init(
    name: str | None = None,
    config: Any = None,
    *,
    tags: Sequence[str] = (),
    notes: str = "",
    dataset: Any = None,
    resume: int | str | Literal[False] | None = None,
    steps: int | None = None,
    diff: bool = False,
) -> TrainingRun:
    """Begins the run of a training in this process. If the dashboard is away, it is told later.

    Args:
        name: Its checkpoints are called NAME@STEP. The default is the script's name.
        config: Its settings, as a dict, an argparse namespace, a dataclass or the like. Secrets are left out.
        dataset: The Rollyard dataset that it trains on, or its name. Results then flag episodes that it has seen.
        resume: A run's id, or a text of your choice, which makes a run at its first use and resumes it afterwards.
            By default a requeued Slurm job resumes its own run. False always makes a new one.
        steps: How many it will take, for the progress bar.
        diff: Also records the changes that are not committed.

    Raises RollyardError if the address, the token or an argument is wrong.
    """
    return TrainingRun(begin(name, config, tags, notes, dataset, resume, steps, diff))


def begin(
    name: str | None, config: Any, tags: Sequence[str], notes: str, dataset: Any, resume: Any, steps: Any, diff: bool
) -> Background | None:
    """None in a process that leaves the logging to another."""
    if not cluster.should_write():
        return None
    body = {
        "name": _script_name() if name is None else name,
        "config": plain_config(config),
        "dataset": getattr(dataset, "name", dataset),
        "steps": steps,
        **labels(tags or (), notes or ""),
        "resume": _checked_resume(resume),
        "job": None if resume is False else cluster.slurm_job(),
        "attempt": secrets.token_hex(16),
    }
    site = dashboard()
    try:
        body = _as_json(body)
    except (TypeError, ValueError) as error:
        raise RollyardError(f"`init` takes text and numbers: {error}.") from None
    background = Background(site, Spool.create(site, body | {"provenance": provenance.capture(diff=diff)}))
    background.start()
    return background


def _checked_resume(resume: Any) -> int | str | None:
    if resume is None or resume is False:
        return None
    if isinstance(resume, str | os.PathLike):
        key = os.fsdecode(resume).strip()
        if key.isprintable() and 0 < len(key) <= 200:
            return key
    elif resume is not True and (run_id := whole_step(resume)):
        return run_id
    raise RollyardError(f"`resume` is a run's id, or a key of up to 200 characters, not {resume!r}.")


def _script_name() -> str:
    script = getattr(sys.modules["__main__"], "__file__", None)
    path = Path(script or "training")
    return (path.absolute().parent.name if path.stem == "__main__" else path.stem)[:80] or "training"


def _as_json(values: dict[str, Any]) -> dict[str, Any]:
    """Parameters often come as NumPy's numbers, or as paths."""
    return json.loads(
        json.dumps(values, default=lambda each: each.tolist() if hasattr(each, "tolist") else os.fspath(each))
    )
