"""Training by imitation, for any back end: data, statistics, metrics, resuming and checkpoints."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, SupportsFloat, TypeVar

from episodes.loading.loader import Batch, Loader
from policies import checkpoint
from policies.checkpoint import CheckpointInfo
from policies.profile import TrainingProfile
from policies.registry import ModelConfig
from policies.samples import Mixture
from policies.training import TrainingError, TrainingJob, TrainingObserver, TrainingStopped, require_finite
from policies.transforms import Transforms, prompt_words

logger = logging.getLogger(__name__)

_POINTS_PER_CURVE = 200
_VALIDATIONS_PER_RUN = 20
_STEPS_PER_VOTE = 10  # a vote among hosts makes each wait for its devices

Config = TypeVar("Config", bound=ModelConfig)


class Learner(ABC):
    """A model being trained. A batch has `Transforms.inputs` with a leading axis, and normalised `actions`."""

    parameters: int

    @abstractmethod
    def update(self, batch: Batch, step: int) -> SupportsFloat:
        """Returns the loss. Steps count from 1."""

    @abstractmethod
    def validation_loss(self, batches: Sequence[Batch]) -> float: ...

    @abstractmethod
    def save(self, folder: Path | None) -> None:
        """Writes the weights, and all that `resume` needs. Ranks after 0 get None."""

    @abstractmethod
    def resume(self, folder: Path) -> None: ...

    def start_from(self, folder: Path, their_transforms: Transforms) -> None:
        """Takes another checkpoint's weights. Its vocabulary is the beginning of ours."""
        raise TrainingError("This back end cannot fine-tune a checkpoint.")

    def on_any_host(self, true_here: bool) -> bool:
        """All hosts call this at the same step. Without it, a training on several saves only at its usual steps."""
        return False

    def learning_rate(self, step: int) -> float | None:
        return None

    def lineage(self) -> dict[str, Any]:
        return {}


def imitate(
    job: TrainingJob,
    observer: TrainingObserver,
    backend: str,
    config_type: type[Config],
    build: Callable[[TrainingJob, Config, Transforms], Learner],
) -> None:
    parent = checkpoint.read_info(job.init_from) if job.init_from else None
    if parent and parent.backend != backend:
        raise TrainingError(f"A {parent.backend} checkpoint cannot be fine-tuned as a {backend} policy.")
    config = config_type.model_validate(parent.config if parent else job.config.model_dump())
    data = Mixture(job.sources, observer.warn, parent.specs if parent else None)
    transforms = _inherited(parent, data) if parent else data.fit_transforms(config.image_size, config.max_prompt_words)
    for warning in transforms.warnings(data.specs.state.names, data.specs.action.names):
        observer.warn(warning)
    max_words = transforms.tokenizer.length
    if any(len(prompt_words(prompt)) > max_words for prompt in data.prompts):
        observer.warn(f"The model reads only the first {max_words} words of a prompt; some have more.")

    learner, batches_done = build(job, config, transforms), 0
    if job.resume_from:
        earlier = checkpoint.read_info(job.resume_from)
        if earlier.transforms != transforms:
            raise TrainingError("The data no longer give the checkpoint's statistics, so training cannot resume.")
        learner.resume(job.resume_from)
        batches_done = earlier.samples_seen // job.batch_size
    elif job.init_from and parent:
        learner.start_from(job.init_from, parent.transforms)

    leading = job.cluster.rank == 0
    if leading:
        _describe(job, data, learner, batches_done)
    profile = TrainingProfile.of(data.episodes, transforms) if leading else None
    held_out = data.validation_batches(job, transforms, config.horizon)
    with closing(data.loader(job, transforms, config.horizon)) as loader:
        for step, metrics, stopping in _steps(job, observer, learner, loader, held_out, batches_done):
            if step not in job.save_steps and not stopping:
                continue
            folder = job.scratch / f"step-{step}"
            if leading:
                folder.mkdir(parents=True, exist_ok=True)
            learner.save(folder if leading else None)
            if profile is not None:
                info = CheckpointInfo(
                    backend=backend,
                    config=config.model_dump(),
                    specs=data.specs,
                    transforms=transforms,
                    horizon=config.horizon,
                    execute=config.execute,
                    step=step,
                    samples_seen=step * job.batch_size,
                    parameters=learner.parameters,
                    metrics={name: value for name, value in metrics.items() if name.endswith("loss")},
                    lineage={**job.lineage, "augmented": data.augments(job), **learner.lineage()},
                )
                checkpoint.write_info(folder, info)
                profile.save(folder)
                observer.saved(folder)
            if stopping:
                raise TrainingStopped(step)


def _steps(
    job: TrainingJob, observer: TrainingObserver, learner: Learner, loader: Loader, held_out: list[Batch], done: int
) -> Iterator[tuple[int, dict[str, float], bool]]:
    """Trains and reports. Pauses where it may have to save, with the step, its metrics, and whether to stop there."""
    report_every = min(100, max(1, job.steps // _POINTS_PER_CURVE))
    validate_every = report_every * max(1, job.steps // report_every // _VALIDATIONS_PER_RUN)
    losses: list[SupportsFloat] = []  # read late, so that the device never waits for us
    since = time.perf_counter()
    for step, batch in enumerate(loader.batches(done, job.steps), start=done + 1):
        losses.append(learner.update(batch, step))
        saving = step in job.save_steps
        reporting, stopping = saving or step % report_every == 0, _stops_at(step, job, observer, learner)
        if not reporting and not stopping:
            continue
        metrics = {"loss": sum(map(float, losses)) / len(losses)}
        require_finite(metrics["loss"], step)
        if (rate := learner.learning_rate(step)) is not None:
            metrics["learning_rate"] = rate
        metrics["steps_per_second"] = len(losses) / (time.perf_counter() - since)
        if held_out and (saving or step % validate_every == 0):
            metrics["validation_loss"] = learner.validation_loss(held_out)
        if reporting:
            observer.progress(step, metrics)
        yield step, metrics, stopping
        losses, since = [], time.perf_counter()


def _stops_at(step: int, job: TrainingJob, observer: TrainingObserver, learner: Learner) -> bool:
    stopping = observer.stopping() and step < job.steps
    if job.cluster.hosts == 1:
        return stopping
    return step % _STEPS_PER_VOTE == 0 and learner.on_any_host(stopping)


def _inherited(parent: CheckpointInfo, data: Mixture) -> Transforms:
    """The parent's transforms, since its weights fit only its own statistics. New words are added."""
    tokenizer = parent.transforms.tokenizer.extended(data.prompts)
    return parent.transforms.model_copy(update={"tokenizer": tokenizer})


def _describe(job: TrainingJob, data: Mixture, learner: Learner, step: int) -> None:
    samples = f"{sum(each.samples for each in data.episodes):,}{' augmented' if data.augments(job) else ''}"
    logger.info(
        "Training %s parameters on %s samples from %s episodes, from step %s",
        *(f"{learner.parameters:,}", samples, f"{len(data.episodes):,}", step),
    )
