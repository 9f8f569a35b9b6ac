"""Conditions as people type them, and what the factors declare."""

import pytest

from simulators.arena.tasks import INSTRUCTIONS as ARENA
from simulators.libero.tasks import TASKS as LIBERO
from simulators.metaworld.tasks import INSTRUCTIONS as METAWORLD
from simulators.perturbations.condition import Condition
from simulators.perturbations.factor import BadCondition, Input, Range, Testbed
from simulators.perturbations.paraphrasing import paraphrases
from simulators.perturbations.registry import factors, offered
from simulators.robosuite.tasks import INSTRUCTIONS as ROBOSUITE

TWO_TASKS = Testbed("ours", ["a", "b"], ["corner", "Wrist"], {"a": "do a", "b": "do b"}, frozenset(factors.names()))


@pytest.mark.parametrize(
    ("typed", "canonical"),
    [
        ("prompt:swap,light:0.50", "light:0.5,prompt:swap"),
        (" Prompt: SWAP ; Light = .5 ,", "light:0.5,prompt:swap"),
        ("camera:5°, light:50%", "camera:5,light:0.5"),
        ("camera: 5\u00a0degrees\r\nmass:×2", "camera:5,mass:2"),
        ("table color:1", "table_colour:1"),
        ("arm-start:0.05 m", "arm_start:5"),
        ("light:1...0.4", "light:0.4..1"),
        ("noise:1..10%", "noise:0.01..0.1"),
        ("light:0.4-1, camera:0-8°", "camera:0..8,light:0.4..1"),
        ("light:1..1", "light:1"),
        ("noise:1e-5,blur:-0", "blur:0,noise:1e-05"),
        ("freeze,blank:ALL,swap:wrist.L-1", "blank:all,freeze:all,swap:wrist.L-1"),
        (" ", ""),
    ],
)
def test_a_condition_has_one_text_however_it_is_typed(typed, canonical):
    assert str(Condition.parse(typed)) == canonical
    assert Condition.parse(canonical) == Condition.parse(typed)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("lihgt:1", "Did you mean light"),
        ("xyz:1", "Known: camera, light, .*, prompt"),
        ("light", "light takes a number from 0 to 4"),
        ("light:-1", "not '-1'"),
        ("light:nan", "not 'nan'"),
        ("light:1e999", "not '1e999'"),
        ("light:5°", "not '5°'"),
        ("light:0.4..9", "not '9'"),
        ("camera:5,15", "one level, with a decimal point"),
        ("camera:0,5", "one level, with a decimal point"),
        ("camera:5 light:0.5", "not '5 light:0.5'"),
        ("light 0.5", "Write it as light:0.5"),
        ("distractors:1.5", "whole number"),
        ("prompt:other", "prompt takes empty, paraphrase or swap, not 'other'"),
        ("freeze:../x", "name of one camera"),
        ("light:1,Light:2", "light is given twice"),
        (":0.5", "is no factor with a level"),
        ("freeze:top", "ours has no camera 'top'. It has corner, Wrist"),
        ("light:0.4..1", "Only collect"),
    ],
)
def test_a_bad_condition_is_refused_with_its_cause(typed, cause):
    with pytest.raises(BadCondition, match=cause):
        Condition.parse(typed).fitted(TWO_TASKS)


def test_a_camera_gets_the_spelling_of_its_benchmark():
    assert str(Condition.parse("freeze:wrist,blank:CORNER").fitted(TWO_TASKS)) == "blank:corner,freeze:Wrist"


def test_each_range_is_drawn_evenly_and_by_itself():
    both = [Condition.parse("light:0.4..1,distractors:0..2").drawn(seed).levels for seed in range(300)]
    alone = [Condition.parse("light:0.4..1").drawn(seed).levels["light"] for seed in range(300)]
    assert [each["light"] for each in both] == alone
    assert 0.4 <= min(alone) < 0.42 and 0.98 < max(alone) <= 1 and 120 < sum(each < 0.7 for each in alone) < 180
    assert {each["distractors"] for each in both if each["light"] < 0.6} == {0, 1, 2}


@pytest.mark.parametrize("name", factors.names())
def test_a_factor_can_play_its_own_grid_and_train_against_it(name):
    factor = factors.get(name)
    levels = factor.grid(TWO_TASKS)
    assert 1 <= len(levels) <= 3 and factor.neutral not in levels
    for level in levels:
        condition = Condition.parse(f"{name}:{level}").fitted(TWO_TASKS)
        assert condition.changes == {name: level} and condition.phrase.startswith(("At ", "With"))
        if span := factor.training_range(level):
            assert span.low <= min(level, factor.neutral) and max(level, factor.neutral) <= span.high
            assert Condition.parse(str(Condition({name: span}))).levels == {name: span}


def test_what_a_level_says_of_a_policy():
    light, prompt, blank, freeze = map(factors.get, ("light", "prompt", "blank", "freeze"))
    assert (light.phrase(0.5), light.training_range(0.5)) == ("At half the light", Range(0.4, 1))
    assert (freeze.replaces("wrist"), prompt.replaces("swap")) == (Input("camera", "wrist"), Input("instruction"))
    assert [blank.replaces("wrist"), prompt.replaces("empty"), prompt.replaces("paraphrase")] == [None] * 3
    assert blank.grid(TWO_TASKS) == ["corner", "Wrist"]  # a swap tests nothing where all episodes begin with one view
    assert [blank.training_range("wrist"), prompt.training_range("swap")] == [None] * 2


def test_a_benchmark_says_why_it_lacks_a_factor():
    blind = Testbed("blind", ["a"], [], {"a": "Do it.", "b": "do it"}, frozenset({"mass"}))
    has, why_not = offered(blind)
    assert set(has) == {"mass", "state_noise", "state", "action_noise", "prompt"}
    assert why_not["blur"] == why_not["freeze"] == "blind has no camera."
    assert "does not offer the factor light" in why_not["light"]
    assert "swap" not in has["prompt"].grid(blind)
    with pytest.raises(BadCondition, match="has a task with a different one"):
        Condition.parse("prompt:swap").fitted(blind)


def test_our_instructions_have_written_paraphrases_that_no_other_task_shares():
    own = {*METAWORLD.values(), *ARENA.values(), *ROBOSUITE.values()}
    others = [text for instruction in own for text in paraphrases(instruction)]
    assert len(set(others) - own) == 2 * len(own)
    assert not [task.prompt for task in LIBERO.values() if "please" in paraphrases(task.prompt)[0]]


@pytest.mark.parametrize(
    ("instruction", "reworded"),
    [
        (
            "Pick up the bowl next to the plate and place it on the rack",
            "Lift the bowl beside the plate and put it on the rack",
        ),
        ("turn on the stove and put the pot on it", "switch on the stove and place the pot on it"),
        ("put the fire out", "put the fire out, please"),
        ("stay close to the open door.", "stay close to the open door, please"),
        ("把杯子拿起来", "把杯子拿起来, please"),
        ("", ""),
    ],
)
def test_rules_reword_only_what_keeps_its_meaning(instruction, reworded):
    assert paraphrases(instruction) == [reworded]
