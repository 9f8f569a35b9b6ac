"""`correct`: trains an A2C2 head, which corrects each action of a frozen base policy."""

from typing import Any, Literal

from episodes.specs import Specs
from jobs import benchmarks, named_servers, outputs
from jobs.errors import BadParameters
from jobs.kinds import playing, train
from jobs.kinds.registry import Plan, RunKind
from jobs.models import Checkpoint, Dataset, Output
from jobs.params import (
    EXPERT,
    ZERO,
    BatchSize,
    LearningRate,
    Line,
    NewName,
    Params,
    PolicyName,
    Seed,
    field,
    is_url,
)
from policies.correction.info import PRESETS
from policies.samples import fine_tuning_problem


class CorrectParams(Params):
    policy: PolicyName = field(
        title="Base policy", description="A checkpoint, a registered server or a ws:// address.", choices="checkpoint"
    )
    dataset: Line = field(title="Dataset", description="Demonstrations, such as the base's own.", choices="dataset")
    preset: Literal["light", "transformer"] = field(
        "light", title="Head", description="Light is an MLP, for control loops that have little time."
    )
    name: NewName | None = field(None, title="Checkpoint name", description="Leave empty to have one chosen.")
    cameras: Line | None = field(
        None,
        title="Cameras",
        description="What the head sees at every step, such as wrist. Needed if things move by themselves.",
    )
    latents: bool = field(True, title="Give the head the base's latent", advanced=True)
    steps: train.TrainingSteps | None = field(
        None, title="Training steps", description=train.PRESETS_OWN, advanced=True
    )
    batch_size: BatchSize | None = field(None, title="Batch size", description=train.PRESETS_OWN, advanced=True)
    learning_rate: LearningRate | None = field(
        None, title="Peak learning rate", description=train.PRESETS_OWN, advanced=True
    )
    seed: Seed = field(0, title="Seed", advanced=True)

    def camera_places(self, of_base: Specs) -> tuple[int, ...]:
        wanted = list(dict.fromkeys((self.cameras or "").replace(",", " ").split()))
        for name in wanted:
            if name not in of_base.camera_names:
                known = ", ".join(of_base.camera_names) or "none"
                raise BadParameters({"cameras": f"The base has no camera '{name}'. It has: {known}."})
        return tuple(map(of_base.camera_names.index, wanted))


def plan(params: CorrectParams) -> Plan:
    if params.policy in (EXPERT, ZERO):
        raise BadParameters({"policy": f"'{params.policy}' plans no chunks, so there is nothing to correct."})
    data = outputs.find(Output.DATASET, params.dataset, field="dataset")
    if is_url(params.policy):  # a head must be able to name its base
        layout = benchmarks.usual_layout_of(data.run.benchmark if data.run else None)
        server = {"name": outputs.unused_name(Output.CHECKPOINT, params.policy), "url": params.policy, "layout": layout}
        params = params.model_copy(update={"policy": named_servers.register(server).name})
    base = outputs.find(Output.CHECKPOINT, params.policy, field="policy")
    if base.run and base.run.kind == "correct":
        raise BadParameters({"policy": f"{params.policy} is corrected already. Correct its base."})
    if playing.chunk_settings(base).get("backend") == Checkpoint.CONTROLLER:
        raise BadParameters({"policy": f"{params.policy} plans no chunks, so there is nothing to correct."})
    known, dataset = (
        Checkpoint.objects.filter(name=params.policy).first(),
        Dataset.objects.filter(name=params.dataset).first(),
    )
    if known and known.is_server and not known.info["mapping"]:
        advice = "so it could see the dataset otherwise than a benchmark. Register it with one."
        raise BadParameters({"policy": f"{known.name} has no key mapping of its own, {advice}"})
    if known and known.is_ours and dataset:
        trained = Specs.model_validate(known.info["specs"])
        params.camera_places(trained)
        if problem := fine_tuning_problem(trained, dataset.name, Specs.model_validate(dataset.specs)):
            raise BadParameters({"dataset": problem})
    preset = PRESETS[params.preset]
    filled: dict[str, Any] = {
        name: getattr(params, name) or getattr(preset, name) for name in ("steps", "batch_size", "learning_rate")
    }
    name = params.name or outputs.unused_name(Output.CHECKPOINT, f"{params.policy}-corrected")
    return Plan(
        title=f"Correct {params.policy} as {name}",
        params=params.model_copy(update={"name": name, **filled}),
        items={"correct": {}},
        needs=[base, data],
        makes=[(Output.CHECKPOINT, name)],
        fields=playing.server_fields(playing.ExternalServer.behind(playing.chunk_settings(base))),
    )


KIND = RunKind(
    title="Correct",
    description="Train an A2C2 head, which corrects each action of a frozen policy from that step's observation.",
    params=CorrectParams,
    plan=plan,
    executor="jobs.executors.correct:CorrectExecutor",
    finish=train.finish,
)
