"""`correct`: trains a residual head (A2C2), which corrects each action of a frozen base policy."""

from typing import Literal

from jobs.catalog import benchmarks, outputs
from jobs.errors import BadParameters
from jobs.kind import Plan
from jobs.kinds.common.training import PRESETS_OWN, CheckpointName, TrainingKind, TrainingSteps, with_preset
from jobs.launch import registered_servers
from jobs.models import Dataset, Output
from jobs.models.checkpoints import ServerInfo
from jobs.models.requirements import TORCH
from jobs.params import BatchSize, LearningRate, Line, Params, PolicyName, RunSeed, field, is_url
from jobs.serving.corrected import Corrected
from jobs.serving.source import resolve
from policies.checkpoint import CheckpointInfo
from policies.correction.info import PRESETS
from policies.samples import fine_tuning_problem
from rollyard.specs import Specs


class CorrectParams(Params):
    policy: PolicyName = field(
        title="Base policy", description="A checkpoint, a registered server or a ws:// address.", choices="checkpoint"
    )
    dataset: Line = field(title="Dataset", description="Demonstrations, such as the base's own.", choices="dataset")
    preset: Literal["light", "transformer"] = field(
        "light", title="Head", description="Light is an MLP, for control loops that have little time."
    )
    name: CheckpointName = None
    cameras: Line | None = field(
        None,
        title="Cameras",
        description="What the head sees at every step, such as wrist. Needed if things move by themselves.",
    )
    latents: bool = field(True, title="Give the head the base's latent", advanced=True)
    steps: TrainingSteps | None = field(None, title="Training steps", description=PRESETS_OWN, advanced=True)
    batch_size: BatchSize | None = field(None, title="Batch size", description=PRESETS_OWN, advanced=True)
    learning_rate: LearningRate | None = field(None, title="Peak learning rate", description=PRESETS_OWN, advanced=True)
    seed: RunSeed = 0

    def camera_places(self, of_base: Specs) -> tuple[int, ...]:
        wanted = list(dict.fromkeys((self.cameras or "").replace(",", " ").split()))
        for name in wanted:
            if name not in of_base.camera_names:
                known = ", ".join(of_base.camera_names) or "none"
                raise BadParameters({"cameras": f"The base has no camera '{name}'. It has: {known}."})
        return tuple(map(of_base.camera_names.index, wanted))


class Correct(TrainingKind[CorrectParams]):
    title = "Residual head (A2C2)"
    description = "Train a small head that corrects each action of a frozen policy from that step's observation."
    params = CorrectParams
    executor = "jobs.kinds.correct.executor:CorrectExecutor"

    def plan(self, params: CorrectParams) -> Plan:
        data = outputs.find_dataset(params.dataset)
        if is_url(params.policy):  # a head must be able to name its base
            layout = benchmarks.usual_layout_of(data.run.benchmark if data.run else None)
            name = outputs.unused_name(Output.CHECKPOINT, params.policy)
            server = {"name": name, "url": params.policy, "layout": layout}
            params = params.model_copy(update={"policy": registered_servers.register(server).name})
        base, dataset = resolve(params.policy), Dataset.objects.filter(name=params.dataset).first()
        if not base.capabilities.correctable:
            is_head = f"{base.name} is {base.what} already. Correct its base."
            cause = is_head if base.capabilities.chunked else base.why_no_chunks
            raise BadParameters({"policy": f"There is nothing to correct. {cause}"})
        info = base.checkpoint and base.checkpoint.info
        if isinstance(info, ServerInfo) and not info.mapping:
            advice = "so it could see the dataset and a benchmark differently. Register it with one."
            raise BadParameters({"policy": f"{base.name} has no observation mapping of its own, {advice}"})
        if isinstance(info, CheckpointInfo) and dataset:
            params.camera_places(info.specs)
            if problem := fine_tuning_problem(info.specs, dataset.name, dataset.typed_specs):
                raise BadParameters({"dataset": problem})
        name = params.name or outputs.unused_name(Output.CHECKPOINT, f"{params.policy}-corrected")
        return Plan(
            title=f"Train {name}, a residual head for {params.policy}",
            params=with_preset(params, PRESETS[params.preset], name),
            items={"correct": {}},
            needs=[base.output, data],
            requires=[TORCH, *base.requirements()],
            makes=[(Output.CHECKPOINT, name)],
            policy=Corrected(base_name=base.name),
            fields=base.run_fields(),
        )
