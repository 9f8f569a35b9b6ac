"""The controller, its schedule and its learners. Runs use a tiny model with random weights."""

import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import torch
from django.urls import reverse
from safetensors.numpy import load_file

from jobs.errors import BadParameters
from jobs.launch.launching import launch
from jobs.models import Checkpoint
from jobs.processes.servers import start_env_server
from jobs.rollout.loop import run_episode
from jobs.rollout.settings import EpisodeSettings
from jobs.storage import storage
from policies.checkpoint import write_info
from policies.controller import bins, cloning
from policies.controller.actors import ControllerActor
from policies.controller.features import Features
from policies.controller.info import ControllerInfo
from policies.controller.network import ControllerNetwork, fresh
from policies.controller.numpy_controller import FILE, Controller, history_values
from policies.controller.perception import Perception
from policies.controller.policy import ControllerPolicy, ControllerSettings
from policies.controller.samples import CloningJob, Samples
from policies.reinforcement import grpo
from policies.reinforcement.contract import Tuning
from rollyard.keys import EpisodeKey
from rollyard.recording import Recording
from rollyard.specs import Specs
from simulators.client import EnvClient
from tests.support import tiny_vlms
from tests.support.helpers import run_now, serving
from tests.support.training import Observer

pytestmark = pytest.mark.xdist_group("controller")
# Not the arena's order or movements: the controller goes by the specs alone.
SPECS = Specs(
    cameras=[{"name": "front", "height": 32, "width": 32}],
    state={"names": ["x", "y"]},
    action={"names": ["pitch", "jump", "yaw"], "low": [-16, 0, -64], "high": [16, 1, 64]},
    control_dt=0.05,
)
CONFIG = {"vlm": "none", "image_size": 32, "question": "{name}", "layer": -1, "pooling": "last", "perceive_every": 4}
NAMES = ("blue box", "green barrel", "purple pill", "red ball", "yellow egg")


def info_for(specs):
    return ControllerInfo(config=CONFIG, specs=specs, names=NAMES)


def untrained(specs, width=5):
    return fresh(width, bins.tables(specs), np.random.default_rng(0))


class NameAlone:
    """Features that say which name was asked, and a log of the questions."""

    def __init__(self):
        self.asked = []

    def ask(self, frame, name):
        self.asked.append((frame, name))
        return Features(np.float32([name == each for each in NAMES]))


def test_the_history_is_the_last_twenty_scaled_and_rounded_oldest_first():
    assert history_values([]).tolist() == [0] * 40
    assert history_values([(1, 1), (-64, 0.3)]).tolist() == pytest.approx(
        [0] * 36 + [0.0156, 0.0625, -1, 0.0188], abs=1e-7
    )
    assert history_values([(64 * step, 0) for step in range(30)])[::2].tolist() == list(range(10, 30))


def test_it_asks_at_first_on_a_new_name_and_so_many_steps_after_the_last_call():
    perception = Perception(3)
    assert [perception.steps_held(name) for name in "aaaaabbbbcd"] == [0, 1, 2, 0, 1, 0, 1, 2, 0, 0, 0]


def test_the_export_acts_without_torch_as_the_network_would(tmp_path):
    controller, random = untrained(SPECS), np.random.default_rng(1)
    feature, history = np.float32(random.normal(size=5)), np.float32(random.normal(size=40))
    chosen = bins.nearest(np.array([[-7.5, 0.9, 30]]), bins.tables(SPECS))
    assert controller.action(chosen[0]).tolist() == [-8, 1, 32]
    expected = ControllerNetwork(controller)(*(torch.tensor(each) for each in (feature[None], history[None], chosen)))
    controller.save(tmp_path / FILE)
    program = f"""
import sys, numpy as np
from policies.controller.numpy_controller import Controller
loaded = Controller.load({str(tmp_path / FILE)!r})
log_probs = loaded.log_probs(np.array({feature.tolist()}), np.array({history.tolist()}))
print(loaded.log_prob(log_probs, np.array({chosen[0].tolist()})))
assert not {{"torch", "pydantic", "jax"}} & set(sys.modules)
"""
    assert float(subprocess.check_output([sys.executable, "-c", program])) == pytest.approx(expected.item(), abs=1e-4)


def test_sampling_follows_the_probabilities():
    controller, random = untrained(SPECS), np.random.default_rng(0)
    log_probs = np.log([0.2, 0.8, *np.full(23, 1 / 23), 0.52, *np.full(12, 0.04)])
    drawn = np.array([controller.sample(log_probs, random) for _ in range(3000)])
    assert (drawn[:, [0, 2]] == 0).mean(0) == pytest.approx([0.2, 0.52], abs=0.03)


def test_cloning_learns_to_turn_to_the_token_that_matches_the_question(tmp_path):
    def samples_of(seed):
        """Two image tokens hold a sign each, and the question holds one of the two."""
        random = np.random.default_rng(seed)
        left, asked = random.choice([-1, 1], (2, 600))
        features = np.stack([left, -left, asked], 1)[..., None] * np.arange(1, 9) + 5
        actions = np.stack([np.zeros(600), asked > 0, np.where(left == asked, -16, 16)], 1)
        labels = bins.nearest(actions, bins.tables(SPECS))
        return Samples(np.float32(features), np.arange(600), np.zeros((600, 40), np.float32), labels), actions

    (taught, _), (new, actions) = samples_of(0), samples_of(1)
    cloning.train(CloningJob(info_for(SPECS), taught, new, 200, 64, 3e-3, 0, tmp_path / "c"), Observer())
    controller, random = Controller.load(tmp_path / "c" / FILE), np.random.default_rng(0)
    sampled = [controller.sample(controller.log_probs(each.ravel(), np.zeros(40)), random) for each in new.features]
    assert (
        np.mean(
            [
                (np.sign(controller.action(each))[1:] == np.sign(wanted[1:])).all()
                for each, wanted in zip(sampled, actions, strict=True)
            ]
        )
        > 0.97
    )


@pytest.fixture(scope="module")
def arena():
    config = {"cameras": ["front"], "resolution": 32, "quality": "fast"}
    with (
        closing(start_env_server("simulators.arena.adapter:Arena", config)) as server,
        closing(EnvClient(server.url)) as env,
    ):
        yield env, env.reset({"task": "waypoints", "seed": 0}).specs


def roll_out(env, policy, folder, steps, **key):
    settings = EpisodeSettings(
        EpisodeKey(**{"task": "waypoints", "split": "train", "seed": 0, "index": 0} | key), steps
    )
    assert run_episode(env, policy, settings, folder).error == ""
    return Recording(folder)


def test_an_episode_logs_every_step_and_the_wrong_name_is_never_the_target(arena, tmp_path):
    env, specs = arena
    controller, source = untrained(specs), NameAlone()
    policy = ControllerPolicy(info_for(specs), controller, source, ControllerSettings(reference=controller))
    first, again = (roll_out(env, policy, tmp_path / name, 10) for name in "ab")
    np.testing.assert_array_equal(first.actions, again.actions)
    assert not np.array_equal(first.actions, roll_out(env, policy, tmp_path / "c", 10, sample=1).actions)
    assert first.stream("steps_held")[1].tolist() == [0, 1, 2, 3, 0, 1, 2, 3, 0, 1]
    assert first.info.frame_steps["front"] == [0, 4, 8, 10] and first.stream("prefix_z")[0].tolist() == [0, 4, 8]
    np.testing.assert_array_equal(
        [frame for frame, _ in source.asked[:3]], [frame for _, frame in first.frames("front", stop=9)]
    )
    assert first.stream("history")[1][9, -18:] == pytest.approx((first.actions[:9, 2:] / [64, 16]).ravel(), abs=1e-4)
    assert first.stream("reference_log_probs")[1].shape == (10, 45) and len(first.stream("truth.bearing")[1]) == 11
    misled = ControllerPolicy(info_for(specs), controller, source := NameAlone(), ControllerSettings(wrong_name=True))
    target = roll_out(env, misled, tmp_path / "d", 10).info.prompt_at(0)
    assert len(told := {name for _, name in source.asked}) == 1 and told < set(NAMES) - {target}


def test_grpo_teaches_the_controller_what_is_rewarded_and_the_penalty_holds_it_back(arena, tmp_path, monkeypatch):
    env, specs = arena
    untrained(specs).save(tmp_path / FILE)
    write_info(tmp_path, info_for(specs))
    monkeypatch.setattr(grpo, "step_rewards", lambda recording, _: np.float64(recording.actions[:, 0] == 1))

    def forward_after_training(kl):
        actor = ControllerActor(tmp_path, Tuning(2e-3, 0), NameAlone())
        for index in range(8):
            group = [roll_out(env, actor, tmp_path / f"{kl}-{index}-{n}", 2, index=index, sample=n) for n in range(8)]
            metrics = grpo.update(
                actor, [group], grpo.Objective(kl=kl, epochs=4, batch_size=16), np.random.default_rng(0)
            )
            assert metrics.get("first_ratio_error", 0) < 1e-4
        return np.mean(roll_out(env, actor, tmp_path / f"{kl}", 60, index=99).actions[:, 0] == 1)

    assert forward_after_training(0) > 0.7 and forward_after_training(30) < 0.55


@pytest.mark.slow
def test_from_the_teacher_to_a_reinforced_adapter(home, member, tmp_path):
    vlm, short = tiny_vlms.idefics(tmp_path), {"benchmark": "arena/waypoints", "max_steps": 6}
    taught = run_now("collect", benchmark="arena/waypoints", episodes=3, perceive_every=5, name="tour")
    demo = Recording(storage().local_path(taught.episodes.earliest("id").path))
    marked = np.flatnonzero(demo.stream("steps_held")[1] == 0).tolist()
    assert len(demo.info.prompts) == 3 and set(demo.info.prompts) < set(marked) and max(np.diff(marked)) == 5
    assert demo.info.frame_steps["front"] == [*marked, demo.info.steps]

    with serving("serve_features", vlm, "--image-size", "32") as port:
        shared = {"feature_servers": f"http://127.0.0.1:{port}"}
        trained = run_now("train", dataset="tour", vlm=vlm, image_size=32, steps=200, name="walker", **shared)
        assert trained.status == "succeeded", trained.error
        misled = run_now("evaluate", policy="walker", episodes=1, wrong_name=True, **short, **shared)
    assert Checkpoint.objects.get().info_json["config"]["perceive_every"] == 5
    assert (misled.result["errors"], misled.execution, misled.repeatable) == (0, {"wrong_name": True}, False)
    timeline = member.get(reverse("episode", args=[misled.episodes.get().pk])).context["timeline"]
    second_call = min([5, *(step for step, _ in timeline["prompts"][1:])])
    assert timeline["modelCalls"] == [0, second_call] and timeline["latents"]["width"] == 5 * 24
    assert {"Bins", "Log-probability", "True bearing"} < {plot["title"] for plot in timeline["plots"]}

    settings = {"groups": 4, "group_size": 3, "batch_size": 8, "epochs": 1, "validation_episodes": 0, "lora_rank": 2}
    tuned = run_now(
        "reinforce", policy="walker", benchmark="arena/waypoints", max_steps=40, iterations=1, name="lora", **settings
    )
    assert tuned.status == "succeeded" and not tuned.warnings, (tuned.error, tuned.warnings)
    adapter = load_file(storage().local_path(tuned.checkpoints.get().path) / "adapter/adapter_model.safetensors")
    assert all(weights.any() for weights in adapter.values()) and all("text_model" in name for name in adapter)
    played_on = run_now("evaluate", policy="lora", episodes=1, record_reference=True, **short)
    assert played_on.result["errors"] == 0, played_on.error
    assert member.get(reverse("checkpoint", args=[played_on.checkpoint_id])).status_code == 200


@pytest.mark.parametrize(
    ("kind", "given", "cause"),
    [
        ("train", {"dataset": "unmarked", "vlm": "some/model"}, "without perceive_every"),
        ("train", {"dataset": "tour", "vlm": "some/model", "question": "What?"}, "must hold"),
        ("train", {"dataset": "tour", "init_from": "walker"}, "is a controller"),
        ("correct", {"dataset": "tour", "policy": "walker"}, "no action chunks"),
        ("evaluate", {"benchmark": "arena/waypoints", "policy": "walker", "execute": 2}, "no action chunks"),
        ("evaluate", {"benchmark": "arena/waypoints", "policy": "zero", "wrong_name": True}, "Only a controller"),
        ("reinforce", {"benchmark": "arena/waypoints", "policy": "walker", "noise": 0.1}, "takes no noise"),
    ],
)
def test_what_cannot_work_is_refused_at_launch(records, kind, given, cause):
    launch("collect", {"benchmark": "arena/waypoints", "name": "unmarked"})
    launch("collect", {"benchmark": "arena/waypoints", "name": "tour", "perceive_every": 4})
    launch("train", {"dataset": "tour", "vlm": "some/model", "name": "walker"})
    with pytest.raises(BadParameters, match=cause):
        launch(kind, given)
