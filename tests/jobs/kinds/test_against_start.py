"""What a training's page and its checkpoints say of their validations."""

import pytest

from jobs.models import Checkpoint, Output, Run
from tests.support.reading import won, words
from tests.support.synthetic import checkpoint, evaluation, head_info, training

pytestmark = pytest.mark.usefixtures("records")


def grpo(*validations, status="succeeded"):
    """A run from a start that wins 10 of 20, with a checkpoint for each string of outcomes."""
    evaluation(start := checkpoint("start"), won(10, 20), split="validation")
    run = Run.objects.create(kind="reinforce", title="GRPO", params={"name": "tuned"}, status=status)
    run.needs.set(Output.objects.filter(name="start"))
    for step, outcomes in enumerate(validations, start=1):
        made = checkpoint(f"tuned@{step}", training=run, step=step)
        made.info_json["lineage"]["reinforced"] = {"run": run.pk, "params": {"benchmark": "toy/point"}}
        Checkpoint.objects.filter(pk=made.pk).update(parent=start, info_json=made.info_json)
        evaluation(made, outcomes, split="validation")
    return run


def starred(member, run):
    (chart,) = member.get(f"/curves/data?run={run.pk}").json()["charts"]
    return words(member.get(f"/runs/{run.pk}/")).count("★ best"), chart["series"][0]["best"]


@pytest.mark.parametrize(
    ("wins", "on_run", "on_checkpoint", "stars"),
    [
        (10, "No significant change from its start : +0.0 points on 20 episodes", "Not significant", (0, None)),
        (13, "No significant change from its start : +15.0 points", "Not significant , p = 0.250", (0, None)),
        (18, "Better than its start : +40.0 points on 20 episodes, p = 0.008", "Better , p = 0.008", (1, 1)),
        (2, "Worse than its start : −40.0 points", "This checkpoint is worse than its start", (0, None)),
    ],
)
def test_grpo_is_judged_against_its_start(member, wins, on_run, on_checkpoint, stars):
    run = grpo(won(wins, 20))
    assert starred(member, run) == stars
    assert on_run in words(member.get(f"/runs/{run.pk}/"))
    assert on_checkpoint in words(member.get(f"/checkpoints/{run.checkpoints.get().pk}/"))


def test_a_failed_run_borrows_no_star_from_its_start(member):
    assert starred(member, grpo(status="failed")) == (0, None)


def test_the_verdict_allows_for_the_number_of_checkpoints_on_both_pages(member):
    run = grpo(won(16, 20), won(10, 20))  # by itself the first has p = 0.031
    assert starred(member, run) == (0, None)
    for address in (f"/runs/{run.pk}/", f"/checkpoints/{run.checkpoints.earliest('step').pk}/"):
        assert "p = 0.063" in words(member.get(address))


def test_a_tiny_validation_neither_wins_nor_shrinks_the_others(member):
    run = training()
    for step, outcomes in enumerate([won(18, 20), won(9, 20), "S"], start=1):
        evaluation(checkpoint(f"p@{step}", training=run, step=step), outcomes, split="validation")
    (chart,) = member.get(f"/curves/data?run={run.pk}").json()["charts"]
    assert [chart["series"][0][name] for name in ("x", "y", "best")] == [[1, 2], [0.9, 0.45], 0]
    assert "lacks 19 of the others' episodes" in words(member.get(f"/runs/{run.pk}/"))


def test_a_head_and_its_base_are_shown_on_the_episodes_that_they_share(member):
    base, head = checkpoint("base"), checkpoint("head")
    Checkpoint.objects.filter(pk=head.pk).update(parent=base, info_json=head_info(base, head.info.lineage))
    evaluation(base, won(4, 4) + won(0, 16)), evaluation(head, won(3, 4))
    assert "75% 100% −25.0" in words(member.get(f"/checkpoints/{head.pk}/"))
