"""Completing the row of an external evaluator, whose episodes are numbered instances."""

import sys

from jobs.launch.launching import launch
from jobs.models import Run
from tests.support.reading import board_address, words
from tests.support.synthetic import checkpoint


def finished(policy, instances, **more):
    """Launched as usual, and then given its episodes without the evaluator."""
    run = launch("evaluate", {"recipe": "behavior", "policy": policy, "tasks": "radio", "instances": instances, **more})
    for item in run.items.all():
        run.episodes.create(**item.payload, outcome="failure", score=0.5, bytes=0, steps=1, frames=0)
    conditions = {name: run.params[name] for name in ("wrapper", "max_steps")}
    Run.objects.filter(pk=run.pk).update(status="succeeded", fingerprint={"tasks": ["radio"], **conditions})
    return run


def test_complete_launches_only_the_instances_that_the_row_lacks(records, member, set_up, tmp_path):
    set_up(behavior={"python": sys.executable, "directory": tmp_path})
    rules = {"wrapper": "RGBDFullResWrapper", "max_steps": 50}
    for name in "ab":
        finished(checkpoint(name).name, "0-5,9", **rules)
    few = finished("zero", "2,20", **rules)
    address = board_address(few.benchmark.name)
    heading = "Ranking on 7 episodes: wrapper RGBDFullResWrapper, not DefaultWrapper; step limit 50"
    assert heading in words(member.get(address))
    member.post(address, {"complete": few.pk})
    assert Run.objects.get(status="queued").params == few.params | {"instances": "0-1,3-5,9"}
