"""Records with chosen outcomes, for testing what is derived from them."""

from itertools import count

from jobs.kinds.common.rollouts import tally
from jobs.models import Benchmark, Checkpoint, Episode, Output, Run

OUTCOMES = {"S": "success", "F": "failure", "E": "error"}
_numbers = count()
_SCALE = {"q01": [0], "q99": [1]}
_SPECS = {"cameras": [], "state": {"names": ["x"]}, "action": {"names": ["x"]}, "control_dt": 0.1}
_TRANSFORMS = {
    "cameras": [],
    "image_size": 8,
    "tokenizer": {"words": [], "length": 1},
    "state": _SCALE,
    "action": _SCALE,
}
WHOLE_MODEL = {"backend": "flow", "horizon": 16, "execute": 8, "parameters": 5, "config": {"width": 4}, "step": 1}
WHOLE_MODEL |= {"specs": _SPECS, "transforms": _TRANSFORMS}


def recipe_info(recipe):
    return {"backend": "recipe", "recipe": recipe, "config": {}, "mapping": {"name": "rollyard"}}


def head_info(base, lineage):
    config, described = (
        {"architecture": "mlp", "width": 4, "depth": 1},
        {"identity": "", "horizon": 16, "latent_width": 0},
    )
    own = {"config": config, "base": {"name": base.name, **described}, "cameras": [], "state": _SCALE, "action": _SCALE}
    return {"backend": "correction", "specs": _SPECS, "lineage": lineage, **own}


def checkpoint(name, *, training=None, step=100, dataset=None, loss=None, **params):
    Output.objects.create(kind="checkpoint", name=name, ready=True, run=training)
    lineage = {"params": {"name": name, "preset": "tiny", "seed": 0, **params}}
    info = WHOLE_MODEL | {"step": step, "lineage": lineage}
    fields = {"run": training, "dataset": dataset, "step": step, "validation_loss": loss}
    made = Checkpoint.objects.create(
        name=name, path=f"synthetic/{name}", bytes=1000, colour=0, info_json=info, **fields
    )
    made.learnt_from.set([dataset] if dataset else [])
    return made


def training(name="trained"):
    return Run.objects.create(kind="train", title=name, params={"name": name}, status="succeeded")


def evaluation(
    policy, outcomes, *, benchmark="toy/point", seed=0, split="test", status="succeeded", scores=None, **more
):
    """`outcomes` is a string of S, F and E, or a map from task to such a string."""
    benchmark = Benchmark.objects.get(name=benchmark)
    by_task = outcomes if isinstance(outcomes, dict) else {benchmark.tasks[0]: outcomes}
    name = policy.name if isinstance(policy, Checkpoint) else policy
    params = {"policy": name, "benchmark": benchmark.name, "seed": seed, "split": split, "max_steps": None, "delay": 0}
    params["rematch"] = more.pop("rematch", False)
    fingerprint = {"tasks": sorted(benchmark.tasks), "physics_version": "MuJoCo 3.3.0", **more.pop("conditions", {})}
    run = Run.objects.create(
        kind="evaluate",
        title=f"Evaluate {name}",
        params={**params, "episodes": max(map(len, by_task.values()))},
        status=status,
        policy=name,
        checkpoint=policy if isinstance(policy, Checkpoint) else None,
        benchmark=benchmark,
        split=split,
        fingerprint=fingerprint,
        **more,
    )
    Episode.objects.bulk_create(
        Episode(
            run=run,
            path=f"synthetic/{next(_numbers)}",
            bytes=10,
            task=task,
            split=split,
            seed=seed,
            index=index,
            start_hash=f"{task}/{split}/{seed}/{index}",
            outcome=OUTCOMES[letter],
            score=None if letter == "E" else scores[index] if scores else float(letter == "S"),
            steps=10 + index,
            frames=0,
        )
        for task, letters in by_task.items()
        for index, letter in enumerate(letters)
    )
    return run


def earning(policy, returns, *, benchmark="toy/point", **more):
    """An evaluation on a benchmark that ranks by return. `returns` is a list, or one per task. None is an error."""
    Benchmark.objects.filter(name=benchmark).update(metric="return")
    by_task = returns if isinstance(returns, dict) else {Benchmark.objects.get(name=benchmark).tasks[0]: returns}
    letters = {task: "".join("E" if each is None else "F" for each in values) for task, values in by_task.items()}
    run = evaluation(policy, letters, benchmark=benchmark, **more)
    episodes = list(run.episodes.all())
    for episode in episodes:
        episode.total_reward = by_task[episode.task][episode.index]
    Episode.objects.bulk_update(episodes, ["total_reward"])
    counts = tally(run.episodes.all())
    run.update(result=run.spec.finish(run) if counts["failures"] else counts)
    return run
