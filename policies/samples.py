"""Training samples: each step that has frames, with the labels of the steps that follow it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from episodes.loading.augment import augment
from episodes.loading.loader import Batch, Loader
from episodes.loading.order import Clip, Order
from episodes.loading.survey import Source, Surveyed, pooled, sample_steps, survey
from policies.checks import reordering
from policies.training import TrainingError, TrainingJob
from policies.transforms import QuantileScale, Tokenizer, Transforms
from rollyard.policy.observation import Observation
from rollyard.recording import Recording
from rollyard.specs import Specs

_HELD_OUT_EVERY = 20
_MAX_VALIDATION_BATCHES = 8


def observations(recording: Recording, cameras: Sequence[str], which: slice = slice(None)) -> Iterator[Observation]:
    """What a policy would have seen at each step that has an action and a frame from every camera."""
    if not (steps := sample_steps(recording, cameras)[which]):
        return
    frames = {camera: recording.frames(camera, steps[0], steps[-1] + 1) for camera in cameras}
    states = recording.states
    for step in steps:
        images = {camera: next(pixels for at, pixels in coming if at == step) for camera, coming in frames.items()}
        yield Observation(step, recording.info.prompt_at(step), states[step], images)


def encode(recording: Recording, transforms: Transforms, horizon: int, which: slice = slice(None)) -> Batch:
    """A row per sample, at the model's image size. Past the episode's end, the last label repeats."""
    seen = {each.step: transforms.inputs(each) for each in observations(recording, transforms.cameras, which)}
    steps = list(seen)
    chunks = np.minimum(np.add.outer(steps, np.arange(horizon)), recording.info.steps - 1)
    inputs = {name: np.stack([each[name] for each in seen.values()]) for name in seen[steps[0]]}
    return {**inputs, "actions": transforms.action.normalise(recording.labels[chunks])}


def hold_out(episodes: Sequence[Surveyed]) -> tuple[list[Surveyed], list[Surveyed]]:
    """(training, validation). Whole episodes are held out, since neighbouring steps are nearly equal."""
    of_task = defaultdict(list)
    for position, each in enumerate(episodes):
        of_task[each.task].append(position)
    # Task by task, so that no order of the episodes can take most of a task. Each keeps its first for training.
    candidates = [position for positions in of_task.values() for position in positions[1:]]
    held = set(candidates[_HELD_OUT_EVERY - 2 :: _HELD_OUT_EVERY])
    if not held and len(largest := max(of_task.values(), key=len)) > 2:
        held = {largest[-1]}
    training = [each for position, each in enumerate(episodes) if position not in held]
    return training, [episodes[position] for position in sorted(held)]


def mixing_problem(specs: dict[str, Specs]) -> str | None:
    """Why datasets with these specs, by name, cannot be mixed, or None if they can."""
    (first, main), *others = specs.items()
    for name, other in others:
        if difference := _vector_difference(main, f"'{first}'", other, f"'{name}'"):
            return f"{difference}, so they cannot be mixed."
    if any(each.cameras for each in specs.values()) and not _common_cameras(specs):
        listed = "; ".join(f"'{name}' has {', '.join(each.camera_names) or 'none'}" for name, each in specs.items())
        return f"The datasets have no camera in common: {listed}."
    return None


def fine_tuning_problem(trained: Specs, name: str, data: Specs) -> str | None:
    if difference := _vector_difference(trained, "the checkpoint", data, f"'{name}'"):
        return f"{difference}."
    for camera in trained.camera_names:
        if camera not in data.camera_names:
            return f"The checkpoint needs the camera {camera}; '{name}' has {', '.join(data.camera_names) or 'none'}."
    return None


def _vector_difference(one: Specs, one_name: str, other: Specs, other_name: str) -> str | None:
    for what, ours, theirs in (("state", one.state, other.state), ("action", one.action, other.action)):
        if ours.size != theirs.size:
            return f"The {what} has {ours.size} values in {one_name} and {theirs.size} in {other_name}"
        if moved := reordering(ours, theirs):
            return f"The {what}'s {moved[0]} is value {moved[1]} in {one_name} and value {moved[2]} in {other_name}"
    return None


def _common_cameras(specs: dict[str, Specs]) -> list[str]:
    main = next(iter(specs.values()))
    return [camera for camera in main.camera_names if all(camera in each.camera_names for each in specs.values())]


class Mixture:
    """The datasets of one training, surveyed and split. Any back end's trainer gets its batches here."""

    def __init__(self, sources: Sequence[Source], warn: Callable[[str], None], trained: Specs | None = None) -> None:
        """`trained` are the specs of a model to fine-tune. Otherwise the cameras common to all datasets are used."""
        self.specs = _common_specs({each.name: Recording(each.folders[0]).specs for each in sources}, trained, warn)
        self._weights = [source.weight for source in sources]
        split = [hold_out(self._usable(source, warn)) for source in sources]
        self._training, self._held_out = [pair[0] for pair in split], [pair[1] for pair in split]
        self.episodes = [each for episodes in self._training for each in episodes]
        self.prompts = {prompt for each in self.episodes for prompt in each.prompts}
        if not any(self._held_out):
            warn("The dataset has too few episodes to hold any out, so there is no validation loss.")

    def fit_transforms(self, image_size: int, max_prompt_words: int) -> Transforms:
        states, labels, weights = pooled(self._training, self._weights)
        return Transforms(
            cameras=self.specs.camera_names,
            image_size=image_size,
            tokenizer=Tokenizer.fit(self.prompts, max_prompt_words),
            state=QuantileScale.fit(states, weights),
            action=QuantileScale.fit(labels, weights),
        )

    def augments(self, job: TrainingJob) -> bool:
        return any(each.lossy for each in self.episodes) if job.augment is None else job.augment

    def loader(self, job: TrainingJob, transforms: Transforms, horizon: int) -> Loader:
        def augmented(batch: Batch, number: int, slots: range) -> Batch:
            randoms = (np.random.default_rng([job.seed, 5, number, slot]) for slot in slots)
            return {**batch, "images": np.stack(list(map(augment, batch["images"], randoms)))}

        adjust = augmented if self.augments(job) else None
        scratch = job.scratch if self._repeats_samples(job) else None
        return self._loader(self._training, job, transforms, horizon, job.seed, job.buffer_bytes, adjust, scratch)

    def validation_batches(self, job: TrainingJob, transforms: Transforms, horizon: int) -> list[Batch]:
        """This host's part of a few batches, which are the same for every seed."""
        samples = sum(each.samples for episodes in self._held_out for each in episodes)
        if not samples:
            return []
        with closing(self._loader(self._held_out, job, transforms, horizon, 0, job.buffer_bytes // 4)) as loader:
            return list(loader.batches(0, min(_MAX_VALIDATION_BATCHES, -(-samples // job.batch_size))))

    def _repeats_samples(self, job: TrainingJob) -> bool:
        draws = job.steps * job.batch_size * np.divide(self._weights, sum(self._weights))
        return bool(np.any(draws > [sum(each.samples for each in episodes) for episodes in self._training]))

    def _usable(self, source: Source, warn: Callable[[str], None]) -> list[Surveyed]:
        found = survey(source, self.specs.camera_names)
        if empty := len(source.folders) - len(found):
            warn(f"Episodes of '{source.name}' left out, for having no step with an action and all frames: {empty}.")
        usable = [each for each in found if each.finite]
        if not_finite := len(found) - len(usable):
            warn(f"Episodes of '{source.name}' left out, for holding NaN or infinity: {not_finite}.")
        if not usable:
            raise TrainingError(f"The dataset '{source.name}' has no episode with finite values, actions and frames.")
        return usable

    def _loader(
        self,
        datasets: Sequence[Sequence[Surveyed]],
        job: TrainingJob,
        transforms: Transforms,
        horizon: int,
        seed: int,
        buffer_bytes: int,
        adjust: Callable[[Batch, int, range], Batch] | None = None,
        scratch: Path | None = None,
    ) -> Loader:
        weights = [weight for weight, episodes in zip(self._weights, datasets, strict=True) if episodes]
        datasets = [episodes for episodes in datasets if episodes]

        def decode(clip: Clip) -> Batch:
            recording = Recording(datasets[clip.dataset][clip.episode].folder)
            return encode(recording, transforms, horizon, slice(clip.start, clip.start + clip.length))

        sample_bytes = sum(values.nbytes for values in decode(Clip(0, 0, 0, 1)).values())
        counts = [[each.samples for each in episodes] for episodes in datasets]
        order = Order(counts, weights, job.batch_size, seed, buffer_bytes // sample_bytes)
        return Loader(order, decode, host=job.cluster.rank, hosts=job.cluster.hosts, adjust=adjust, scratch=scratch)


def _common_specs(specs: dict[str, Specs], trained: Specs | None, warn: Callable[[str], None]) -> Specs:
    if problem := mixing_problem(specs):
        raise TrainingError(problem)
    (first, main), *others = specs.items()
    if not main.action.size:
        raise TrainingError(f"The dataset '{first}' has no actions to imitate.")
    for name, each in specs.items():
        if trained and (problem := fine_tuning_problem(trained, name, each)):
            raise TrainingError(problem)
    used = trained.camera_names if trained else _common_cameras(specs)
    if unused := sorted({camera for each in specs.values() for camera in each.camera_names} - set(used)):
        reason = "not every dataset has them" if trained is None else "the checkpoint has no input for them"
        warn(f"These cameras are not used, since {reason}: {', '.join(unused)}.")
    for name, other in others:
        if abs(other.control_dt / main.control_dt - 1) > 0.02:
            warn(f"'{name}' runs at {1 / other.control_dt:.4g} Hz, and '{first}' at {1 / main.control_dt:.4g} Hz.")
        if (other.state.names, other.action.names) != (main.state.names, main.action.names):
            warn(f"'{name}' names its state or action otherwise than '{first}'. They are mixed by position.")
    by_name = {camera.name: camera for camera in main.cameras}
    return main.model_copy(update={"cameras": tuple(by_name[name] for name in used)})
