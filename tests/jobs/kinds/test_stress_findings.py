"""What a stress test plays, and what it says of chosen outcomes."""

import pytest

from jobs.errors import BadParameters
from jobs.kinds.stress.findings import diagnose
from jobs.kinds.stress.trials import Seen
from jobs.launch.launching import clone, launch
from jobs.queue import backlog
from tests.support.stress_tests import loaded

GOOD = "S" * 76 + "F" * 4


def said(policy, expert=None):
    return {each.kind: str(each) for each in diagnose(loaded(policy, expert), [*policy][1:], "success").findings}


def test_the_worst_comes_first_with_the_cause_of_its_new_failures():
    found = loaded({"": GOOD, "camera:5": GOOD, "blur:2": "F" * 16 + GOOD[16:], "light:0.5": "F" * 36 + GOOD[36:]})
    light = found.policy["light:0.5"]
    for index, cause in enumerate(["dropped"] * 20 + ["stalled"] * 16 + [""] * 40 + ["stalled"] * 4):
        light["task", index] = light["task", index]._replace(cause=cause)
    first, second, _, last = diagnose(found, ["camera:5", "blur:2", "light:0.5"], "success").findings
    assert (first.text, first.factor, first.level) == ("At half the light, success falls by 45 points.", "light", 0.5)
    assert "“dropped” (20 of 36)" in first.detail and (second.kind, second.factor) == ("weakness", "blur")
    assert last.text.endswith("5°, it loses nothing measurable: the drop in success lies between −6 and 6 points.")


def test_failing_without_an_input_is_no_weakness():
    assert "So it uses the instruction." in said({"": GOOD, "prompt:swap": "F" * 80})["reliance"]
    assert "does not prove" in said({"": GOOD, "prompt:empty": "F" * 80})["reliance"]


def test_a_condition_that_never_reached_the_policy_shows_no_robustness():
    conditions = ["blur:2", "swap:all"]
    found = loaded(dict.fromkeys(["", *conditions], GOOD))
    for episodes in found.policy.values():
        episodes |= {key: each._replace(seen=Seen(actions="a", given=["state"])) for key, each in episodes.items()}
    assert [each.kind for each in diagnose(found, conditions, "success").findings] == ["untold", "untold", "control"]


def test_a_fall_that_may_be_chance_is_still_shown():
    assert "It goes from 100% to 20%." in said({"": "SSSSS", "blur:2": "SFFFF"})["unclear"]


def test_unchanged_actions_leave_nothing_open():
    found, seen = loaded({"": "SSSSS", "blur:2": "SSSSS"}), Seen(actions="a", changed=["camera top"])
    for episodes in found.policy.values():
        episodes |= {key: each._replace(seen=seen) for key, each in episodes.items()}
    assert [each.kind for each in diagnose(found, ["blur:2"], "success").findings] == ["control", "harmless"]


def test_few_episodes_or_a_hopeless_control_do_not_read_as_robustness():
    assert (
        "too few to tell: the drop in success lies between −52 and 52"
        in said({"": "SSSSS", "blur:2": "SSSSS"})["unclear"]
    )
    hopeless = "S" * 40 + "F" * 360
    assert said({"": hopeless, "blur:2": hopeless}).keys() == {"floor"}


def test_errors_are_told_and_show_neither_weakness_nor_robustness():
    found = said({"": GOOD, "blur:2": "E" * 40 + GOOD[40:]})
    assert found.keys() == {"errors", "unclear", "control"} and "40 of 80 episodes ended in an error" in found["errors"]
    assert said({"": GOOD, "blur:2": "E" * 80}).keys() == {"errors", "control"}
    assert said({"": "E" * 80, "blur:2": GOOD}).keys() == {"errors", "floor"}


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        (GOOD, GOOD, "is still possible"),
        (GOOD, "F" * 30 + GOOD[30:], "may have become harder, or the expert may be brittle"),
        (GOOD, "F" * 80, "leaves open whether the task is still possible"),
        ("F" * 80, "F" * 80, "does not show"),
        (GOOD, "E" * 80, "ended in errors"),
    ],
)
def test_an_experts_success_shows_the_task_possible_and_its_failure_proves_nothing(before, after, verdict):
    assert verdict in said({"": GOOD, "mass:3": "F" * 40 + GOOD[40:]}, {"": before, "mass:3": after})["weakness"]


@pytest.mark.parametrize(
    ("conditions", "claimed"),
    [
        ({"swap:top": ["same"] * 3}, True),
        ({"swap:top": ["same", "same", "moved"]}, False),
        ({"swap:top": ["unchanged input"] * 3}, False),
        ({"freeze:top": ["same, but for the first frame"] * 3}, False),
        ({"swap:top": ["same"] * 3, "blur:2": ["moved"] * 3}, False),
    ],
)
def test_ignoring_needs_another_input_and_the_very_same_actions(conditions, claimed):
    top, found = ["camera top"], loaded({"": "SSS", **dict.fromkeys(conditions, "SSS")})
    notes = {
        "same": Seen(actions="a", given=top, changed=top, changed_from_start=top),
        "moved": Seen(actions="b", given=top, changed=top, changed_from_start=top),
        "unchanged input": Seen(actions="a", given=top),
        "same, but for the first frame": Seen(actions="a", given=top, changed=top),
    }
    for perturb, names in {"": ["unchanged input"] * 3, **conditions}.items():
        for (key, played), name in zip(found.policy[perturb].items(), names, strict=True):
            found.policy[perturb][key] = played._replace(seen=notes[name])
    texts = [
        each.text for each in diagnose(found, [*conditions], "success", ["top"]).findings if each.kind == "ignored"
    ]
    assert texts == (["It ignores the top camera."] if claimed else [])


def test_cameras_that_stand_in_for_each_other_are_not_ignored():
    changes = {"": [], "blank:a": ["camera a"], "blank:b": ["camera b"], "blank:all": ["camera a", "camera b"]}
    found = loaded(dict.fromkeys(changes, "SSS"))
    for perturb, changed in changes.items():
        notes = {"given": changes["blank:all"], "changed": changed, "changed_from_start": changed}
        seen, episodes = Seen(actions="b" if perturb == "blank:all" else "a", **notes), found.policy[perturb]
        episodes |= {key: each._replace(seen=seen) for key, each in episodes.items()}
    assert "ignored" not in {each.kind for each in diagnose(found, [*changes][1:], "success", ["a", "b"]).findings}


@pytest.mark.parametrize(("pairs", "kind"), [(3, "unclear"), (40, "harmless")])
def test_a_few_equal_returns_show_no_robustness(pairs, kind):
    found = loaded(dict.fromkeys(["", "blur:2"], "S" * pairs))
    for episodes in found.policy.values():
        episodes |= {key: each._replace(total_reward=1.0) for key, each in episodes.items()}
    assert diagnose(found, ["blur:2"], "return").findings[-1].kind == kind


def planned(**params):
    return launch("stress", {"policy": "zero", "benchmark": "metaworld/demo", **params}, inline=True)


@pytest.mark.parametrize(
    ("factors", "conditions"),
    [
        ("light", "light:0.75,light:0.5"),
        ("light,prompt", "light:0.75,light:0.5,prompt:empty,prompt:paraphrase,prompt:swap"),
        ({"light": [0.5, 0.25], "prompt": "swap"}, "light:0.5,light:0.25,prompt:swap"),
        (["light:0.5", "light:50%", "swap"], "light:0.5,swap:corner,swap:wrist"),
        ("Camera: 5, 15°, table color=1,", "camera:5,camera:15,table_colour:1"),
        ("light:0.5,0.25,prompt:empty,paraphrase", "light:0.5,light:0.25,prompt:empty,prompt:paraphrase"),
    ],
)
def test_factors_may_be_written_in_several_ways_and_a_clone_keeps_them(records, factors, conditions):
    run = planned(factors=factors)
    assert run.params["factors"] == conditions and clone(run, None).params == run.params


def test_all_is_the_default(records):
    assert planned(factors="All").params == planned().params


@pytest.mark.parametrize(
    ("params", "refusal"),
    [
        ({"factors": "ligth"}, "light"),
        ({"factors": "blur noise"}, "as in blur,noise"),
        ({"factors": "light:9"}, "from 0 to 4"),
        ({"factors": "light:0.4..1"}, "not a range"),
        ({"factors": "camera:0,5"}, "one level or two"),
        ({"factors": "prompt:empty,swap"}, "Write prompt:swap"),
        ({"factors": "swap:roof"}, "no camera 'roof'"),
        ({"factors": " , "}, "at least one factor"),
        ({"factors": "0.5"}, "no factor"),
        ({"factors": "mass", "benchmark": "toy/point"}, "does not offer"),
        ({"factors": [f"camera:{degrees / 2}" for degrees in range(101)]}, "at most 100"),
        ({"episodes": 1000}, "at most 100,000"),
    ],
)
def test_what_cannot_be_played_is_refused(records, params, refusal):
    with pytest.raises(BadParameters) as refused:
        planned(**params)
    assert refusal in " ".join(refused.value.errors.values())


def test_items_are_written_as_it_goes_and_each_task_is_built_once(records):
    run = planned(factors="mass:3,blur:2", episodes=25)
    assert (run.items.count(), backlog.unwritten(run)) == (8, 4 * 25 * (3 + 2) - 8)
    backlog.top_up(run)
    tasks = [item.payload["key"]["task"] for item in run.items.order_by("pk")]
    assert tasks == [task for task in run.benchmark.tasks for _ in range(125)]
