"""The administrator's file, and what a member may put into a recipe."""

import codecs

import pytest

from jobs.errors import BadParameters, Unhealthy
from jobs.launch.launching import launch
from jobs.models import Run
from jobs.recipes import commands, config
from jobs.recipes.schema import _FORM_FIELDS
from jobs.serving.options import PolicyOptions
from jobs.site.doctor import check_recipes
from tests.jobs.recipes.setting_up import EYES, TOOL


def test_every_shipped_recipe_needs_only_an_interpreter_and_has_its_forms(records, set_up, member):
    set_up(**{name: {"python": "python3"} for name in config.SHIPPED}, fork={"extends": "openpi", "python": "python3"})
    loaded = config.load()
    assert (loaded.errors, set(loaded.recipes)) == ({}, {*config.SHIPPED, "fork"})
    for name, recipe in loaded.recipes.items():
        for kind, section in [("train", recipe.train), ("register", recipe.serve), ("evaluate", recipe.evaluate)]:
            assert member.get(f"/launch/{kind}/?recipe={name}").status_code == (200 if section else 404)
    with pytest.raises(BadParameters, match="layout: This is required"):
        launch("register", {"recipe": "openpi", "path": "."})
    form = member.get("/launch/train/?recipe=openpi").text
    assert all(f'name="{name}"' in form for name in ("dataset", "layout", "base_weights", "lora", "fsdp_devices"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"serve": {"command": "python serve.py --port {port}"}}, "never uses a shell"),
        ({"serve": {"command": ["serve.py", "{prot}"]}}, "[serve] uses {prot}"),
        ({"serve": {"command": ["serve.py", "{steps}"]}}, "[serve] uses {steps}"),
        ({"pyhton": "x"}, "pyhton: Extra inputs"),
        ({"mapping": "eyez"}, "No observation mapping is named 'eyez'. Did you mean eyes?"),
        ({"extends": "openpy"}, "No shipped recipe is named 'openpy'"),
        ({"parameters": TOOL["parameters"] | {"port": {"type": "integer"}}}, "itself uses the name port"),
        ({"parameters": TOOL["parameters"] | {"steps": {"type": "integer", "default": "many"}}}, "steps: Input should"),
        ({"train": TOOL["train"] | {"metrics": "(loss"}}, "train.metrics"),
        ({"train": TOOL["train"] | {"metrics": "loss"}}, "needs a group (?P<step>"),
    ],
)
def test_a_faulty_recipe_is_explained_and_hides_no_other(records, set_up, member, change, cause):
    set_up({"eyes": EYES}, bad=TOOL | change, good=TOOL)
    assert list(config.load().recipes) == ["good"]
    with pytest.raises(Unhealthy, match=r"\[recipes\.bad\]") as told:
        check_recipes()
    assert cause in str(told.value)
    with pytest.raises(BadParameters, match="does not load"):
        launch("train", {"recipe": "bad"})
    assert "[recipes.bad]" in member.get("/recipes/").text


def test_the_file_may_come_from_any_editor_and_is_read_again_after_a_repair(records, set_up):
    file = set_up()
    file.write_bytes(b"[recipes.lerobot\n")
    assert "line 1" in config.load().errors[""]
    file.write_bytes('[recipes.lerobot]\npython =\xa0"python"'.encode())
    assert config.load().recipes["lerobot"].python == "python"
    file.write_bytes(codecs.BOM_UTF8 + b'[recipes.lerobot]\r\npython = "venv/bin/python"\r\n')
    assert "needs the interpreter venv/bin/python" in commands.host_problem(config.find("lerobot", "train"))
    (python := file.parent / "venv/bin/python").parent.mkdir(parents=True)
    python.touch(0o755)
    assert check_recipes() == "lerobot"


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"note": "--out=/etc"}, "begins with a dash"),
        ({"note": "a\nb"}, "Control characters"),
        ({"tags": "fine Not"}, "'Not' does not match"),
        ({"steps": "0"}, "greater than or equal to 1"),
        ({"python": "/bin/sh"}, "Unknown parameter"),
        ({"recipe": ["tool"]}, "No recipe with"),
    ],
)
def test_a_member_can_give_only_what_the_recipe_declares(records, set_up, given, cause):
    set_up({"eyes": EYES}, tool=TOOL)
    with pytest.raises(BadParameters, match=cause) as refusal:
        launch("train", {"recipe": "tool", "dataset": "points", **given})
    assert list(refusal.value.errors) == list(given) and not Run.objects.exists()


def test_no_recipe_can_take_the_name_of_a_policys_option():
    assert set(PolicyOptions.model_fields) <= _FORM_FIELDS
