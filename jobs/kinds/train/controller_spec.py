"""`train` with `vlm`: clones a teacher into a controller on that model's hidden state."""

from typing import Annotated

from pydantic import Field

from jobs.catalog import outputs
from jobs.errors import BadParameters
from jobs.kind import Plan
from jobs.kinds.common.training import CheckpointName, TrainingKind, TrainingSteps
from jobs.models import Dataset, Output
from jobs.params import NOT_A_FLAG, BatchSize, LearningRate, Line, Params, PathText, RunSeed, field
from jobs.serving import options
from jobs.serving.controller import Controller
from policies.controller import bins
from policies.controller.features import NAME_MARK, FeatureSpec, Pooling

SHARDS = 32  # the frames are encoded in this many work items, by as many workers as are free


class FeatureParams(Params):
    vlm: PathText = field(
        title="Vision-language model",
        description="A Hugging Face image-text model, by name or folder, such as HuggingFaceTB/SmolVLM-256M-Instruct.",
        allowlist="model",
    )
    image_size: Annotated[int, Field(ge=16, le=2048), NOT_A_FLAG] = field(
        256, title="Image size", description="Pixels per side, as the model gets a frame.", advanced=True
    )
    question: Line = field(
        f"Is there a {NAME_MARK}?", title="Question", description=f"{NAME_MARK} stands for the target.", advanced=True
    )
    layer: Annotated[int, Field(ge=-1000, le=1000), NOT_A_FLAG] | None = field(
        None,
        title="Layer",
        description="Where the hidden state is read. -1 is the last layer, and empty is 70% of the way.",
        advanced=True,
    )
    pooling: Pooling = field(
        "image",
        title="Tokens in the feature",
        description="The last one, the mean of all, or each of the image's and the mean of the question's.",
        advanced=True,
    )

    def spec(self) -> FeatureSpec:
        if NAME_MARK not in self.question:
            raise BadParameters({"question": f"It must hold {NAME_MARK}, or the model never learns the target."})
        return FeatureSpec(**self.model_dump(include=set(FeatureSpec.model_fields)))


class _Data(Params):
    dataset: Line = field(
        title="Dataset", description="Collected from the expert with 'Perceive every' set.", choices="dataset"
    )


class ControllerParams(FeatureParams, _Data):
    name: CheckpointName = None
    steps: TrainingSteps = field(1500, title="Training steps")
    batch_size: BatchSize = field(64, title="Batch size", advanced=True)
    learning_rate: LearningRate = field(1e-3, title="Peak learning rate", advanced=True)
    feature_servers: options.FeatureServers = None
    seed: RunSeed = 0


class TrainController(TrainingKind[ControllerParams]):
    description = "Clone a teacher into a small controller on a frozen vision-language model's hidden state."
    params = ControllerParams
    executor = "jobs.kinds.train.controller_executor:ControllerExecutor"

    def plan(self, params: ControllerParams) -> Plan:
        params.spec()
        data = outputs.find_dataset(params.dataset)
        dataset = Dataset.objects.filter(name=params.dataset).first()
        if dataset and (problem := bins.problem(dataset.typed_specs)):
            raise BadParameters({"dataset": problem})
        made_with = data.run.parameters if data.run else None
        if isinstance(made_with, options.PolicyOptions) and not made_with.perceive_every:
            problem = f"'{data.name}' was collected without perceive_every, so it marks no frames."
            raise BadParameters({"dataset": problem})
        name = params.name or outputs.unused_name(Output.CHECKPOINT, f"controller-{params.dataset}")
        serving = options.PolicyOptions(policy=name, feature_servers=params.feature_servers)
        return Plan(
            title=f"Train {name}",
            params=params.model_copy(update={"name": name}),
            items={f"features {shard + 1}": {"share": shard} for shard in range(SHARDS)} | {"train": {}},
            stages={"train": 1},
            needs=[data],
            requires=Controller().requirements(serving),
            policy=Controller(),
            makes=[(Output.CHECKPOINT, name)],
        )
