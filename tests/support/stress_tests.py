"""Planted policies for tests/plugin/two_cameras.py, and stress tests with chosen outcomes."""

import numpy as np

from jobs.kinds.stress.pairing import Loaded, Played
from jobs.launch.launching import launch
from jobs.models import Benchmark, Episode, Run, WorkItem
from jobs.queue import backlog
from simulators.registry import simulators
from tests.support.synthetic import OUTCOMES

LEFT, RIGHT = "observation/image", "observation/wrist_image"


def add_two_cameras(monkeypatch, metric="success"):
    monkeypatch.setitem(simulators._plug_ins, "two_cameras", "two_cameras:ENTRY")
    fields = {"simulator": "two_cameras", "config": {}, "tasks": ["towards", "opposite"], "metric": metric}
    return Benchmark.objects.create(name="dots", **fields).name


def planted(cameras=(LEFT, RIGHT), listens=True, jitter=0.0):
    """Answers a request with the step to where these cameras, on average, show the dot."""
    random = np.random.default_rng(0)

    def answer(request):
        cells = [np.unravel_index(request[key][..., 0].argmax(), (16, 16)) for key in cameras]
        goal = (0.5 + np.mean(cells, 0) / 32) * (-1 if listens and "opposite" in request["prompt"] else 1)
        return {"actions": np.float32([goal - request["observation/state"] + random.normal(0, jitter, 2)])}

    return answer


def loaded(policy, expert=None):
    """Each maps a condition to a string of S, F and E."""

    def episodes(by_condition):
        return {
            perturb: {("task", index): Played(OUTCOMES[letter]) for index, letter in enumerate(letters)}
            for perturb, letters in by_condition.items()
        }

    return Loaded(episodes(policy), episodes(expert or {}), [])


def stress_test(policy, outcomes, *, finished=True, **params):
    """A run on toy/point. `outcomes` maps each condition, and "" for the control, to a string of S, F and E."""
    given = {"benchmark": "toy/point", "episodes": len(outcomes[""]), "factors": [*filter(None, outcomes)]}
    run = launch("stress", {"policy": str(policy), **given, **params}, inline=True)
    backlog.top_up(run)
    for item in run.items.all():
        key, perturb = item.payload["key"], item.payload.get("perturb", "")
        if letter := outcomes[perturb][key["index"] : key["index"] + 1]:
            fields = {"outcome": OUTCOMES[letter], "cause": "dropped" if letter == "F" else "", "steps": 5, "frames": 0}
            Episode.objects.create(run=run, item=item, perturb=perturb, path="absent", bytes=1, **key, **fields)
    run.update(fingerprint={"tasks": ["point"]}, checkpoint=None if isinstance(policy, str) else policy)
    if finished:
        run.items.update(status=WorkItem.Status.DONE)
        run.update(status="succeeded", result=run.spec.finish(run))
    return Run.objects.get(pk=run.pk)
