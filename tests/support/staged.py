"""Evaluations whose episodes have chosen stages and causes."""

from jobs.models import Episode
from tests.support.synthetic import evaluation

PICK = ["approached", "grasped", "lifted", "succeeded"]
PUSH = ["approached", "touched", "succeeded"]


def ending(stages, stage, cause="", **more):
    """An episode's columns. The stage "error" stands for an error after the first stage."""
    outcome = {"succeeded": "success", "error": "error"}.get(stage, "failure")
    stage = stages[0] if stage == "error" else stage
    return {"stages": stages, "stage": stage, "outcome": outcome, "cause": cause, **more}


def staged(policy, endings, **more):
    """`endings` maps each task to the `ending` of each of its episodes."""
    letters = {task: "".join(each["outcome"][0].upper() for each in listed) for task, listed in endings.items()}
    run = evaluation(policy, letters, **{"benchmark": "toy/pair", **more})
    episodes = list(run.episodes.all())
    for episode in episodes:
        vars(episode).update(endings[episode.task][episode.index])
    Episode.objects.bulk_update(episodes, {name for listed in endings.values() for each in listed for name in each})
    return run
