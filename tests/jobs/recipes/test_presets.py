"""Evaluation presets: what they fix, what they show, and what becomes of a run that departs from one."""

import json
import threading

import numpy as np
import pytest
from django.core.management import call_command
from openpi_client import msgpack_numpy
from websockets.sync.server import serve

from jobs.errors import BadParameters
from jobs.launch import launching, registered_servers
from jobs.launch.launching import launch
from jobs.models import Benchmark, Run
from jobs.recipes import config
from jobs.recipes.presets import PRESETS
from jobs.results import leaderboard, published
from policies.serving.layouts import LAYOUTS
from rollyard.policy.observation import Observation
from rollyard.specs import Specs
from simulators.libero.tasks import RULES
from tests.support.helpers import constant, external_server, run_now, work

LABS = """
[mappings.eyes]
cameras = [{ key = "eye", position = 0 }]
prompt = "say"

[presets.paper]
title = "Our paper"
benchmark = "mixed"
layout = "eyes"
episodes = 2
execute = 4
groups = { Easy = ["goal-*"], Hard = ["never"] }
differences = ["The paper's <dot> is green."]
published = { checkpoint = "lab/best", source = "Table 2", overall = 61.25, groups = { Easy = 92.0 } }
"""


@pytest.fixture
def paper(home, set_up, runs_in_process):
    """A lab's own preset. Any policy solves two of its three tasks."""
    set_up().write_text(LABS)
    tasks = ["goal-at-20", "goal-5-to-7", "never"]
    Benchmark.objects.create(name="mixed", simulator="toy", config={"height": 32, "width": 32}, tasks=tasks)
    with external_server(constant([0, 0])) as (address, requests):
        registered_servers.register({"name": "mine", "url": address, "layout": "rollyard"})
        yield requests


def test_a_preset_fixes_mapping_and_episodes_and_shows_the_published_score_beside_ours(paper, member, capsys):
    call_command("launch", "evaluate", "policy=mine", "preset=paper", "--inline")
    printed, said = capsys.readouterr()
    result = json.loads(printed)["result"]["preset"]
    assert {frozenset(request) for request in paper} == {frozenset({"eye", "say"})}
    assert len(paper) == 2 * (5 + 2 + 5)  # a request every 4 steps, in episodes of 20, 5 and 20
    figures = [*result["groups"], result["overall"]]
    assert [(each["name"], each["successes"], each["episodes"], each["published"]) for each in figures] == [
        ("Easy", 4, 4, 0.92),
        ("Hard", 0, 2, None),
        ("All episodes", 4, 6, 0.6125),
    ]
    assert result["overall"]["interval"] == pytest.approx([0.3000, 0.9032], abs=1e-4)  # Wilson's, for 4 of 6
    page = member.get(f"/runs/{Run.objects.get().pk}/").text
    for shown in ("66.7%", "30.0–90.3%", "61.25%", "92.0%", "Table 2", "those of lab/best. They say nothing of mine"):
        assert shown in said and shown in page
    assert "<dot> is green" in said and "&lt;dot&gt; is green" in page


def test_a_run_keeps_its_preset_as_launched_and_is_not_pooled_with_another_mapping(paper, set_up):
    run = launch("evaluate", {"policy": "mine", "preset": "paper"}, inline=True)
    assert launching.clone(run, None).params == run.params
    set_up().write_text(LABS.partition("[presets")[0])
    run = work(run)
    assert run.result["preset"]["overall"]["published"] == 0.6125
    plain = run_now("evaluate", policy="mine", benchmark="mixed", episodes=1, execute=4)
    assert plain.fingerprint == run.fingerprint
    assert leaderboard.pooling_key(plain) != leaderboard.pooling_key(run)


def test_a_changed_run_shows_no_published_score(paper, member):
    run = run_now("evaluate", policy="mine", preset="paper", episodes=1, layout="rollyard")
    result, page = run.result["preset"], member.get(f"/runs/{run.pk}/").text
    assert result["departures"] == ["episodes is 1, not 2", "layout is rollyard, not eyes"]
    assert (result["published"], result["overall"]["published"], result["overall"]["successes"]) == (None, None, 2)
    assert "not the preset&#x27;s result" in page and "61.25" not in page and "Table 2" not in page


def test_a_baseline_departs_only_by_what_was_changed(records):
    values = {"policy": "zero", "preset": "lerobot-metaworld"}
    assert launch("evaluate", values, inline=True).title == "Evaluate zero with the preset lerobot-metaworld"
    note = published.compare(launch("evaluate", values | {"max_steps": 1}, inline=True))["note"]
    assert note == "This is not the preset's result: max_steps is 1, not the benchmark's own limit."


def test_a_row_that_lacks_episodes_shows_no_published_score(paper, member):
    run = run_now("evaluate", policy="mine", preset="paper")
    run.episodes.filter(task="never").delete()  # as if it had been cancelled after the easy tasks
    page = member.get(f"/runs/{run.pk}/").text
    assert "92.0%" in page and "61.25" not in page and "once its row has all its episodes" in page


@pytest.mark.parametrize(
    "change",
    [{"execute": 2}, {"seed": 1}, {"max_steps": 9}, {"delay": 1}, {"split": "validation"}],
    ids=str,
)
def test_each_change_is_in_the_title(paper, change):
    values = {"policy": "mine", "preset": "paper"}
    assert launch("evaluate", values, inline=True).title == "Evaluate mine with the preset paper"
    assert launch("evaluate", values | change, inline=True).title.endswith("with a changed preset paper")


@pytest.mark.parametrize(
    ("values", "edit", "problem"),
    [
        ({"benchmark": "toy/pair"}, ("", ""), "benchmark: Leave this out. The preset paper runs mixed"),
        ({"preset": "papr"}, ("", ""), "papr.*paper"),
        ({"layout": "nose"}, ("", ""), "layout: .*nose"),
        ({}, ('"mixed"', '"gone"'), "preset: .*gone"),
        ({}, ('["never"]', '["nevr"]'), "group 'Hard' has none of the tasks"),
        ({}, ('layout = "eyes"', 'layout = "ears"'), r"\[presets.paper\].*ears"),
        ({}, ("Easy = 92.0", "Simple = 92.0"), "published.groups has Simple"),
        ({}, ("61.25", "612.5"), "published.overall"),
        ({}, ("overall =", 'url = "javascript:go()", overall ='), "published.url"),
    ],
)
def test_what_does_not_fit_is_refused_at_launch(paper, set_up, values, edit, problem):
    set_up().write_text(LABS.replace(*edit))
    with pytest.raises(BadParameters, match=problem):
        launch("evaluate", {"policy": "mine", "preset": "paper"} | values, inline=True)
    assert not Run.objects.exists()


def test_a_server_that_names_its_own_mapping_is_not_passed_off_as_the_presets(paper):
    def talk(connection):
        connection.send(msgpack_numpy.packb({"rollyard": {"mapping": {"name": "", "prompt": "prompt"}}}))
        list(connection)

    with serve(talk, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        run = run_now("evaluate", policy=f"ws://127.0.0.1:{server.socket.getsockname()[1]}", preset="paper")
    assert (run.status, run.episodes.count()) == ("failed", 0)
    assert "benchmark=mixed episodes=2 and no preset" in run.error


def test_a_shipped_preset_cannot_be_replaced(set_up):
    set_up().write_text(LABS.replace("presets.paper", "presets.openpi-libero"))
    assert config.find_preset("openpi-libero").episodes == 50
    assert "Rollyard has a preset of this name" in config.load().errors["presets.openpi-libero"]


def test_the_form_needs_only_a_policy_and_a_preset(records, member):
    form = member.get("/launch/evaluate/?preset=").text
    assert "openpi-libero: 2,000 episodes, published 96.85%" in form
    assert form.index("Whose evaluation") < form.index("Episodes per task") < form.index("More settings")
    response = member.post("/launch/evaluate/?preset=", {"policy": "ws://127.0.0.1:9", "preset": "lerobot-metaworld"})
    run = Run.objects.get()
    assert (run.benchmark.name, run.params["episodes"], run.params["layout"]) == (
        "metaworld/lerobot",
        10,
        "lerobot_metaworld",
    )
    assert "gives no score for lerobot/smolvla_metaworld" in member.get(response.url).text
    assert 'value="lerobot-metaworld" selected' in member.get(f"/launch/evaluate/?clone={run.pk}").text


# The values below are those that test_presets_against_peers.py proves.
@pytest.mark.parametrize(
    ("name", "episodes", "execute", "sizes", "limits"),
    [
        ("openpi-libero", 50, 5, [10] * 4, [220, 280, 300, 520]),
        ("lerobot-libero", 10, 10, [10] * 4, [280, 280, 300, 520]),
        ("lerobot-metaworld", 10, None, [28, 11, 6, 5], None),
    ],
)
def test_the_shipped_presets(records, name, episodes, execute, sizes, limits):
    preset = PRESETS[name]
    benchmark = Benchmark.objects.get(name=preset.benchmark)
    groups = [preset.tasks_of(group, benchmark.tasks) for group in preset.groups]
    assert (preset.episodes, preset.execute, list(map(len, groups))) == (episodes, execute, sizes)
    assert sorted(task for group in groups for task in group) == sorted(benchmark.tasks)
    assert (benchmark.max_steps, benchmark.success_rule) == (None, "ever")
    if limits:
        rules = RULES[benchmark.config["rules"]]
        assert [rules.step_limits[suite] for suite in ("spatial", "object", "goal", "10")] == limits
        assert (benchmark.config["resolution"], benchmark.config["control"]) == (256, "native")
        assert (rules.first_seed, rules.idle_resets) == ((1000, 1) if name == "lerobot-libero" else (None, 0))
        assert np.mean(list(preset.published.groups.values())) == pytest.approx(preset.published.overall)


def test_lerobot_gets_robosuites_frames_turned_by_180_degrees():
    drawn = dict(
        zip(("exterior", "wrist"), np.random.default_rng(0).integers(0, 256, (2, 256, 256, 3), np.uint8), strict=True)
    )
    cameras = [{"name": name, "height": 256, "width": 256} for name in drawn]
    specs = Specs(cameras=cameras, state={"names": list("abcdefgh")}, action={"names": ["a"]}, control_dt=0.05)
    upright = {name: pixels[::-1] for name, pixels in drawn.items()}
    request = LAYOUTS["lerobot_libero"].fitted(specs).pack(Observation(0, "Go", np.arange(8.0), upright))
    np.testing.assert_equal(
        request,
        {
            "observation.images.image": np.rot90(drawn["exterior"], 2),
            "observation.images.image2": np.rot90(drawn["wrist"], 2),
            "observation.state": np.arange(8.0),
            "task": "Go",
        },
    )


def test_lerobots_first_metaworld_request_is_that_of_the_packages_own_renderer(home, runs_in_process):
    import metaworld

    Benchmark.objects.filter(name="metaworld/lerobot").update(tasks=["door-open"])
    with external_server(constant([0, 0, 0, 0])) as (address, requests):
        params = {"benchmark": "metaworld/lerobot", "layout": "lerobot_metaworld", "episodes": 2, "max_steps": 1}
        run = run_now("evaluate", policy=address, **params)
    env = metaworld.ALL_V3_ENVIRONMENTS["door-open-v3"](render_mode="rgb_array", camera_name="corner2")
    env.model.camera("corner2").pos = [0.75, 0.075, 0.7]
    env._set_task_called, env._freeze_rand_vec, env.seeded_rand_vec = True, False, True
    env.seed(1001)
    state, _ = env.reset()
    expected = {"observation.image": np.rot90(env.render(), 2), "observation.state": state[:4].astype(np.float32)}
    env.close()
    np.testing.assert_equal(requests[1], expected | {"task": "Open a door with a revolving joint"})
    assert (run.fingerprint["rules"], run.fingerprint["cameras"]) == ("lerobot", ["corner 480×480"])
