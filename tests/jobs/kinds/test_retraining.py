"""Closing the loop on a weakness, and a stress test beside an earlier one."""

import pytest

from jobs.errors import BadParameters
from jobs.kinds.stress.retraining import offers
from jobs.launch.launching import launch
from jobs.models import Benchmark, Checkpoint, Dataset, Group, Output, Run
from tests.jobs.recipes.setting_up import EYES, TOOL, write_recipes
from tests.support.browsing import complaints, press
from tests.support.helpers import run_now, work
from tests.support.stress_tests import stress_test
from tests.support.synthetic import checkpoint

GOOD, POOR = "S" * 38 + "FF", "S" * 18 + "F" * 22
WEAK = {"": GOOD, "brightness:0.5": POOR, "blank:all": POOR, "blur:2": GOOD}


def retrain(member, run, perturb):
    return member.post(f"/api/v1/runs/{run.pk}/retrain", {"perturb": perturb}, content_type="application/json")


@pytest.mark.ci
def test_one_button_collects_trains_and_tests_beside_the_original(home, runs_in_process, example_plug_in, member):
    run_now("collect", benchmark="toy/point", episodes=20, frame_stride=4, name="data")
    run_now("train", dataset="data", preset="linear", steps=5, name="model")
    first = run_now("stress", policy="model", benchmark="toy/point", episodes=7, factors="brightness:0.3")
    # So small a training learns too little to lose, so the weakness is planted.
    first.episodes.update(outcome="failure")
    first.episodes.filter(perturb="").update(outcome="success")
    first.update(result=first.spec.finish(first))
    assert "Collects 20 demonstrations" in member.get(f"/runs/{first.pk}/").text
    press(member, f"/runs/{first.pk}/", "Train against this")
    collected, trained, second = map(work, Group.objects.get().runs.order_by("pk"))
    assert [each.status for each in (collected, trained, second)] == ["succeeded"] * 3

    levels = [float(each.perturb.removeprefix("brightness:")) for each in collected.episodes.all()]
    assert 0.16 <= min(levels) < 0.5 < max(levels) <= 1
    assert not {*collected.episodes.values_list("start_hash")} & {
        *Dataset.objects.get(name="data").episodes.values_list("start_hash")
    }
    made = Checkpoint.objects.get(name=second.policy)
    assert made.parent.name == "model" and {each.name for each in made.learnt_from.all()} == {"data", made.name}
    for change in second.result["beside"]["changes"]:
        counts = [run.episodes.filter(perturb=change["perturb"], outcome="success").count() for run in (first, second)]
        assert [round(7 * change[side]) for side in ("before", "after")] == counts
    assert f"{made.name} against model" in member.get(f"/runs/{second.pk}/").text
    assert f"tests {made.name} beside this one" in member.get(f"/runs/{first.pk}/").text


@pytest.mark.ci
def test_a_recipe_repeats_its_training_on_the_new_demonstrations(home, runs_in_process, member, tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLYARD_RECIPES", str(write_recipes(tmp_path / "recipes.toml", {"eyes": EYES}, tool=TOOL)))
    run_now("collect", benchmark="toy/point", episodes=2, name="data")
    given = {"recipe": "tool", "steps": 2, "gain": 0.5}
    run_now("train", **given, dataset="data", name="model", validate_on="toy/point")
    outcomes = {"": "S" * 6, "brightness:0.5": "F" * 6}
    first = stress_test(Checkpoint.objects.get(name="model"), outcomes, max_steps=3)
    assert "repeats the training of model on them alone" in member.get(f"/runs/{first.pk}/").text
    press(member, f"/runs/{first.pk}/", "Train against this")
    collected, trained, second = map(work, Group.objects.latest("pk").runs.order_by("pk"))
    assert [each.status for each in (collected, trained, second)] == ["succeeded"] * 3
    assert trained.params.items() >= (given | {"dataset": collected.params["name"]}).items()
    assert (second.checkpoint.run, second.result["episodes"], second.result["errors"]) == (trained, 12, 0)


@pytest.mark.usefixtures("records")
class TestWithoutRunning:
    def test_only_weaknesses_that_demonstrations_can_address_get_a_button(self, member):
        run = stress_test(checkpoint("model", steps=70), WEAK)
        assert list(offers(run)) == ["brightness:0.5"]
        assert "cannot show how to succeed" in retrain(member, run, "blank:all").json()["detail"]
        assert "It found: " in retrain(member, run, "blur:2").json()["detail"]
        assert not Group.objects.exists()

    def test_two_people_get_names_of_their_own(self, member):
        run = stress_test(checkpoint("model", steps=70), WEAK)
        first, second = (retrain(member, run, " Brightness: 50%").json() for _ in range(2))
        assert [each["kind"] for each in first] == ["collect", "train", "stress"]
        assert first[0]["params"]["perturb"] == "brightness:0.4..1" and first[1]["params"]["steps"] == 70
        assert [each[2]["params"]["policy"] for each in (first, second)] == ["model-brightness", "model-brightness-2"]
        assert first[2]["params"] == run.params | {"policy": "model-brightness", "beside": run.pk}

    def test_it_goes_on_from_data_of_any_size_and_benchmark(self, member):
        model = checkpoint("model")
        for name, steps in (("large", 10**6), ("tiny", 10)):
            source = launch("collect", {"benchmark": "toy/pair", "seed": 4, "name": name}, inline=True)
            Output.objects.filter(name=name).update(ready=True)
            figures = {"specs": model.info_json["specs"], "episode_count": 1, "step_count": steps, "task_counts": {}}
            model.learnt_from.add(Dataset.objects.create(name=name, run=source, **figures))
        collect, train, _ = retrain(member, stress_test(model, WEAK), "brightness:0.5").json()
        assert (collect["params"]["seed"], train["params"]["mix"]) == (5, {"large": 1, "tiny": 0.001})

    def test_a_policy_that_cannot_be_trained_here_gets_its_demonstrations(self, member):
        run = stress_test("ws://127.0.0.1:9", WEAK)
        assert not complaints(press(member, f"/runs/{run.pk}/", "Collect against this"))
        group = Group.objects.get()
        assert [each.kind for each in group.runs.all()] == ["collect"]
        assert f"beside={run.pk}" in member.get(f"/groups/{group.pk}/").text
        assert f'href="/groups/{group.pk}/"' in member.get(f"/runs/{run.pk}/").text

    def test_a_weakness_that_was_not_tested_again_is_named(self, member):
        earlier = stress_test(checkpoint("model"), WEAK)
        later = stress_test(checkpoint("tuned"), {"": GOOD, "blur:2": GOOD}, beside=earlier.pk)
        assert "this one says nothing of: brightness:0.5." in member.get(f"/runs/{later.pk}/").text

    def test_without_an_expert_there_is_no_button(self, member):
        run = stress_test(checkpoint("model"), WEAK)
        Benchmark.objects.filter(runs=run).update(simulator="robosuite")
        assert "against this" not in member.get(f"/runs/{run.pk}/").text
        assert "has no expert" in retrain(member, run, "brightness:0.5").json()["detail"]

    def test_the_later_page_says_how_much_was_won_back_even_after_the_earlier_is_gone(self, member):
        earlier = stress_test(checkpoint("model"), WEAK | {"noise:0.1": POOR})
        mended = WEAK | {"brightness:0.5": "S" * 33 + "F" * 7, "noise:0.1": "S" * 19 + "F" * 21}
        later = stress_test(checkpoint("tuned"), mended, beside=earlier.pk)
        Run.objects.filter(pk=earlier.pk).delete()
        table = member.get(f"/runs/{later.pk}/").text.partition("tuned against model")[2].partition("</table>")[0]
        assert table.count("<tr") == 4 and ">75%<" in table and ">5%<" not in table  # 15 of 20, and 1 by chance

    def test_beside_needs_a_stress_test_on_the_same_episodes(self):
        earlier, given = stress_test("zero", WEAK), {"policy": "expert", "benchmark": "toy/point", "episodes": 40}
        with pytest.raises(BadParameters, match="seed 0, not 1"):
            launch("stress", given | {"beside": earlier.pk, "seed": 1})
        with pytest.raises(BadParameters, match=r"max_steps .*, not 3"):
            launch("stress", given | {"beside": earlier.pk, "max_steps": 3})
        later = launch("stress", {"policy": "expert", "benchmark": "toy/point", "beside": earlier.pk})
        assert later.params == earlier.params | {"policy": "expert", "beside": earlier.pk}
        with pytest.raises(BadParameters, match="no finished stress test"):
            launch("stress", given | {"beside": earlier.pk + 1})
