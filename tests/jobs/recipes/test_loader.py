"""A recipe that is only a loader, and the uploads that it may load."""

import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from jobs.errors import BadParameters, RunFailed
from jobs.launch.launching import launch
from jobs.models import Checkpoint, Episode, Output, Run
from jobs.processes.servers import ServerFailed
from jobs.recipes import config
from jobs.serving.handle import RolloutContext
from jobs.serving.source import resolve
from jobs.storage import storage
from rollyard.errors import RollyardError
from rollyard.recording import Recording
from rollyard.training.uploads import check_checkpoint, upload_checkpoint
from tests.jobs.recipes.setting_up import EYES, TOOL
from tests.support.helpers import run_now, work
from tests.support.uploading import Link, signed_in, training_of, write_files

REPOSITORY = {
    "jobs/__init__.py": b"SCALE = 0.5",
    "policies/__init__.py": b"",
    "policies/steady.py": b"""
import json
from jobs import SCALE

class Steady:
    cameras, repeatable, connections = [], True, 2

    def __init__(self, action):
        self.action = action

    def reset(self):
        pass

    def act(self, obs):
        assert not obs["images"]
        return [SCALE * each for each in self.action]

def load(path):
    return Steady(json.loads((path / "inner/action.json" if path.is_dir() else path).read_text()))
""",
    "careless.py": b"""
import os, torch
os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "0"

def load(path):
    return torch.load(path, weights_only=False)
""",
}


@pytest.fixture
def loader(set_up, tmp_path):
    """Writes recipes.toml with the recipe `mine`, and any more of its fields."""
    mine = {"python": sys.executable, "directory": write_files(tmp_path / "repo", REPOSITORY)}
    judge = {"python": sys.executable, "evaluate": {"command": ["judge.py"]}}

    def write(**more):
        recipes = {"mine": mine | {"policy": "policies.steady:load"} | more, "tool": TOOL, "judge": judge}
        return set_up({"eyes": EYES}, openpi={"python": sys.executable}, **recipes)

    write()
    return write


@pytest.fixture
def link(monkeypatch):
    monkeypatch.setattr("requests.request", link := Link())
    return link


@pytest.fixture
def weights(tmp_path):
    (file := tmp_path / "action.json").write_text("[1, -0.5]")
    return file


def upload(user, path, **more):
    run = training_of(user)
    return upload_checkpoint(signed_in(user), run.pk, path, **{"step": 1, "key": "k", "recipe": "mine"} | more)


def actions_of(episode):
    return Recording(storage().local_path(episode.path)).actions


def start_server(name):
    return closing(resolve(name).start_server(RolloutContext("rollyard")))


def test_workers_evaluate_an_upload_with_three_lines_of_recipe(home, loader, link, tmp_path, member, monkeypatch):
    weights = write_files(tmp_path / "step", {"inner/action.json": b"[1, -0.5]"})
    monkeypatch.setattr("jobs.queue.dispatch.send", lambda run_id: None)
    made = upload("admin", weights, validate_on=["toy/point", "toy/pair"], episodes=2)
    first, second = Run.objects.filter(pk__in=made["validations"]).order_by("pk")
    assert (second.policy, second.benchmark.name, second.split) == ("gru@1", "toy/pair", "validation")
    assert Run.objects.count() == 3 and Output.objects.count() == 1
    run = work(first)
    assert (run.status, run.result["errors"], run.repeatable, run.connections) == ("succeeded", 0, True, 2), run.error
    assert [actions_of(each)[0].tolist() for each in run.episodes.all()] == [[0.5, -0.25]] * 2
    assert "Uploaded by" in member.get(f"/checkpoints/{made['id']}/").text
    assert "policies.steady:load" in member.get("/recipes/").text


@pytest.mark.ci
def test_a_file_is_registered(home, loader, weights):
    assert run_now("register", recipe="mine", path=str(weights), name="mine").status == "succeeded"
    run = run_now("evaluate", policy="mine", benchmark="toy/brief", episodes=1)
    assert actions_of(run.episodes.get())[0].tolist() == [0.5, -0.25]


def test_a_members_upload_is_loaded_nowhere_without_the_administrators_word(records, loader, link, weights):
    with pytest.raises(RollyardError, match="member_uploads = true"):
        check_checkpoint(signed_in("ada"), recipe="mine", validate_on=())
    with pytest.raises(RollyardError, match="member_uploads = true"):
        upload("ada", weights)
    assert link.parts == []
    loader(member_uploads=True)
    made = upload("ada", weights, validate_on="toy/point")
    evaluation, policy = Run.objects.get(pk=made["validations"][0]), {"policy": made["name"]}
    evaluation.update(checkpoint=made["id"])
    Episode.objects.create(run=evaluation, bytes=1, task="point", index=0, steps=1, frames=0)
    launch("collect", {"benchmark": "toy/point", "name": "data"})
    launches = [
        partial(launch, "evaluate", policy | {"benchmark": "toy/point"}),
        partial(launch, "evaluate", policy | {"recipe": "judge", "tasks": "radio"}),
        partial(launch, "collect", policy | {"benchmark": "toy/point"}),
        partial(launch, "correct", policy | {"dataset": "data"}),
        partial(launch, "latents", {"runs": [evaluation.pk]}),
    ]
    assert all(each().active for each in launches)
    with pytest.raises(BadParameters, match="external tool's model"):
        launch("train", {"dataset": "data", "init_from": made["name"]})

    loader()
    for each in launches:
        with pytest.raises(BadParameters, match="member_uploads = true"):
            each()
    with pytest.raises(RunFailed, match="member_uploads = true"):
        start_server(made["name"])


def test_an_administrators_limited_token_uploads_as_a_member_does(records, loader, link, weights):
    site, settings = signed_in("admin", scopes=["log"]), {"recipe": "mine", "validate_on": "toy/point"}
    send = partial(upload_checkpoint, site, training_of("admin").pk, weights, step=1, key="k", **settings)
    with pytest.raises(RollyardError, match="member_uploads = true"):
        send()
    loader(member_uploads=True)
    made = send()
    assert len(made["validations"]) == 1
    loader()
    with pytest.raises(RunFailed, match="member_uploads = true"):
        start_server(made["name"])


def test_wrong_settings_are_refused_before_anything_is_sent(records, loader, link, weights):
    for settings, cause in [
        ({"recipe": "mien"}, "is named 'mien'. Known: mine"),
        ({"recipe": "judge"}, "No recipe with a `policy` or"),
        ({"recipe": "openpi"}, "must be told each model's layout"),
        ({"recipe": "tool"}, "a folder with done in it"),
        ({"recipe": None, "validate_on": "toy/point"}, "Workers need a recipe"),
        ({"validate_on": ["toy/point", "toy/piont"]}, "validate_on: .*toy/piont"),
        ({"validate_on": "toy/point", "episode": 2}, "episode: Unknown parameter"),
        ({"validate_on": "toy/point", "batch": 4}, "batch: "),
        ({"validate_on": "toy/point", "split": "test"}, "on validation episodes"),
        ({"episodes": 2}, "give `validate_on`"),
    ]:
        with pytest.raises(RollyardError, match=cause):
            upload("admin", weights, **settings)
    assert link.parts == [] and not Output.objects.exists() and not Run.evaluations().exists()


def test_the_weights_are_kept_if_their_validation_becomes_impossible_on_the_way(records, loader, link, weights):
    link.before = lambda request: request.method == "PUT" and loader(policy="no loader")
    made = upload("admin", weights, validate_on="toy/point")
    assert made["validations"] == [] and "stored, but not validated on toy/point" in made["warnings"][0]
    assert Checkpoint.objects.get().run.warnings == made["warnings"]


class Touches:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


def test_code_in_an_upload_does_not_run_whatever_the_loader_and_the_recipe_ask(records, loader, link, tmp_path):
    import torch

    torch.save(Touches(marker := tmp_path / "marker"), file := tmp_path / "model.pt")
    torch.load(file, weights_only=False)
    marker.unlink()  # so the file does hold code
    environment = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "0", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
    loader(policy="careless:load", environment=environment)
    with start_server(upload("admin", file)["name"]) as server, pytest.raises(ServerFailed, match="only tensors"):
        _ = server.url
    assert not marker.exists()


@pytest.mark.parametrize(("version", "safe"), [("2.5.1+cu121", False), ("2.10.0", True)])
def test_a_serve_command_is_held_to_the_same_rules(records, set_up, link, tmp_path, version, safe):
    tool = b"import os, sys; sys.exit(f'{os.listdir(sys.argv[1])} {os.environ[\"TORCH_FORCE_WEIGHTS_ONLY_LOAD\"]}')"
    files = {"tool.py": tool, "torch/__init__.py": b"", "torch/version.py": f"__version__ = '{version}'".encode()}
    recipe = {"python": sys.executable, "directory": write_files(tmp_path / "repo", files)}
    set_up(mine=recipe | {"checkpoints": {"finished": ["done"]}, "serve": {"command": ["tool.py", "{checkpoint}"]}})
    folder = write_files(tmp_path / "step", {"done": b"1"})
    with pytest.raises(RollyardError, match="member_uploads = true"):
        upload("ada", folder)
    name = upload("admin", folder)["name"]
    error, cause = (ServerFailed, r"\['done'\] 1") if safe else (RunFailed, r"has torch 2\.5\.1")
    with pytest.raises(error, match=cause), start_server(name) as server:
        _ = server.url


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        *(({"policy": each}, "write module:loader") for each in ("steady", "steady.py:load", "a/b:load", "a:load()")),
        ({"serve": {"command": ["serve.py"]}}, "leave out either that or serve.command"),
        ({"member_uploads": "no"}, "member_uploads: Input should be a valid boolean"),
        ({"train": TOOL["train"]}, "[train] needs both"),
        ({"parameters": {"gain": {"type": "number", "serving": True}}}, "only the checkpoint's path"),
    ],
)
def test_a_faulty_loader_recipe_is_explained(loader, change, cause):
    loader(**change)
    assert cause in config.load().errors["recipes.mine"]
