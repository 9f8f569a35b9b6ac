"""Heads, Real-Time Chunking and delays, through real runs on the toy simulator."""

import time

import numpy as np
import pytest

from jobs.catalog.deletion import Deletion
from jobs.errors import BadParameters, Refused
from jobs.launch import registered_servers
from jobs.launch.launching import launch
from jobs.launch.sweeps import launch_delay_sweep
from jobs.models import Checkpoint
from jobs.storage import storage
from policies.checkpoint import load_model
from rollyard.policy.observation import Observation
from rollyard.recording import Recording
from tests.support.helpers import external_server, run_now, serving, work
from tests.support.own_server import talking

TOY = {"benchmark": "toy/point", "episodes": 12}


def recordings(run):
    assert run.status == "succeeded", run.error
    return [Recording(storage().local_path(each.path)) for each in run.episodes.order_by("index")]


def refused(field, kind, **params):
    with pytest.raises(BadParameters) as refusal:
        launch(kind, params, inline=True)
    assert list(refusal.value.errors) == [field]


@pytest.mark.slow
def test_a_head_from_training_to_its_page(home, member):
    run_now("collect", benchmark="toy/point", episodes=12, frame_stride=1, name="points")
    training = launch("train", {"dataset": "points", "steps": 30, "batch_size": 16, "name": "base"}, inline=True)
    first = launch("correct", {"policy": "base", "dataset": "points", "steps": 20, "name": "head"}, inline=True)
    refused("mode", "evaluate", policy="head", mode="temporal_ensemble", **TOY)  # also before it exists
    refused("delay", "evaluate", policy="head", delay=9, **TOY)
    work(training)
    assert (work(first).error, Checkpoint.objects.get(name="head").parent.name) == ("", "base")
    head = Checkpoint.objects.get(name="head")
    assert "Nobody knows yet whether this head helps" in member.get(f"/checkpoints/{head.pk}/").text

    cached = sorted(storage().local_path(f"plans/{head.parent_id}").rglob("*.npz"))
    cached[0].unlink(), cached[1].write_bytes(b"cut short")
    seeing = run_now(
        "correct", policy="base", dataset="points", steps=20, cameras="front", preset="transformer", name="eyes"
    )
    assert seeing.log.filter(text="Running base on 2 episodes; 10 are cached").exists()

    late = {"execute": 2, "delay": 2, **TOY}
    plain = recordings(run_now("evaluate", policy="base", **late))
    for ours, theirs in zip(
        recordings(run_now("evaluate", policy="eyes", residual_scale=0, **late)), plain, strict=True
    ):
        for column in ("action", "state", "chunk", "offset"):
            assert ours.column(column).tobytes() == theirs.column(column).tobytes()
        assert ours.stream("prefix_z")[1].tobytes() == theirs.stream("prefix_z")[1].tobytes()
        assert ours.info.frame_steps["front"] == list(range(ours.info.steps + 1))

    with np.load(cached[2]) as offline:  # the cache holds what the server gives for the same frame
        folder = next(
            each.path
            for each in head.dataset.ordered_episodes()
            if cached[2].stem.endswith(each.path.rpartition("/")[2])
        )
        demo, model = Recording(storage().local_path(folder)), load_model(storage().local_path(head.parent.path))
        seen = Observation(0, demo.info.prompt, demo.states[0], {"front": next(demo.frames("front"))[1]})
        np.testing.assert_allclose(
            offline["latent"][0], model.infer_chunk(seen, 0, latents=True).extras["prefix_z"], atol=1e-5
        )

    guided = recordings(run_now("evaluate", policy="base", mode="real_time_chunking", **late))[0].stream("chunk")[1]
    assert np.array_equal(guided[0], plain[0].stream("chunk")[1][0]) and not np.allclose(
        guided[1], plain[0].stream("chunk")[1][1]
    )

    wild = run_now("evaluate", policy="head", residual_scale=10, **late)
    recorded = recordings(wild)[0]
    np.testing.assert_array_equal(
        np.clip(recorded.stream("base_action")[1] + recorded.stream("residual")[1], -1, 1), recorded.actions
    )
    viewer = member.get(f"/episodes/{wild.episodes.first().pk}/").context["timeline"]
    assert [plot["title"] for plot in viewer["plots"]][:3] == ["Base action", "Residual", "Executed action"]
    wild.episodes.update(outcome="failure")
    head.parent.used_by.get(execution={"execute": 2}).episodes.update(outcome="success")
    page = member.get(f"/checkpoints/{head.pk}/")
    assert [test.pairing.pairs for test in page.context["parent_tests"]] == [12]
    assert page.text.index("This head makes its base worse") < page.text.index("Validation loss")

    with (
        serving("serve_policy", "head", "--protocol=behavior", "--execute=2", "--residual-scale=10") as port,
        talking(f"ws://127.0.0.1:{port}") as ask,
    ):
        request = {"observation/image": next(recorded.frames("front"))[1], "prompt": recorded.info.prompt}
        request["rollyard"] = {"noise_key": recorded.info.key.noise_key(0)}
        served = [ask(request | {"observation/state": state})["action"] for state in recorded.states[:2]]
    np.testing.assert_allclose(np.clip(served, -1, 1), recorded.actions[:2], atol=1e-4)

    refused("residual_scale", "evaluate", policy="base", residual_scale=0.5, **TOY)
    refused("policy", "correct", policy="head", dataset="points")
    refused("cameras", "correct", policy="base", dataset="points", cameras="wrist")
    with pytest.raises(Refused, match="corrects this"):
        Deletion([head.parent]).carry_out()
    (storage().local_path(head.parent.path) / "checkpoint.json").open("a").write("\n")
    assert "was trained for another model" in run_now("evaluate", policy="head", **TOY).error


@pytest.mark.slow
def test_a_server_is_a_base_while_it_stays_the_same_and_needs_latents_unless_told(home):
    run_now("collect", benchmark="toy/point", episodes=3, name="points")
    latent = {"prefix_z": np.arange(5.0)}
    with external_server(lambda request: {"actions": np.ones((4, 2)), **latent}) as (url, _):
        assert run_now("correct", policy=url, dataset="points", steps=5, name="head").error == ""
        base = Checkpoint.objects.get(name="head").parent
        assert not base.path and recordings(run_now("evaluate", policy="head", **TOY))[0].stream("residual")[1].any()
        assert base.info_json["mapping"]["name"] == "rollyard"
        refused(
            "policy", "correct", policy=registered_servers.register({"name": "open", "url": url}).name, dataset="points"
        )
        latent["prefix_z"] = -np.arange(5.0)
        assert "was trained for another model" in run_now("evaluate", policy="head", **TOY).error
        latent.clear()
        form = {"policy": base.name, "dataset": "points", "steps": 5, "name": "blind"}
        assert "gives no latents. Set latents=false" in run_now("correct", **form).error
        assert run_now("correct", **form, latents=False).error == ""
        assert len(recordings(run_now("evaluate", policy="blind", **TOY))) == 12


@pytest.mark.usefixtures("runs_in_process")
def test_a_measured_delay_is_taken_once_and_kept_in_the_parameters(home):
    def slow(request):
        time.sleep(0.11)  # over two steps of 50 ms
        return {"actions": np.zeros((400, 2))}

    with external_server(slow) as (url, _):
        run = run_now("evaluate", policy=url, benchmark="toy/never", episodes=1, delay="measured")
        assert "has no real_time_chunking" in run_now("evaluate", policy=url, mode="real_time_chunking", **TOY).error
    assert (
        run.params["delay"] == run.fingerprint["delay"] >= 3
        and f"delay is {run.params['delay']} steps" in run.warnings[0]
    )
    refused("delay", "evaluate", policy=url, delay="soon", **TOY)


@pytest.mark.usefixtures("runs_in_process")
def test_a_delay_sweep_is_one_launch_and_plots_a_line_per_policy(home, member):
    run_now("collect", benchmark="toy/point", episodes=3, name="points")
    launch("train", {"dataset": "points", "name": "flow"}, inline=True)
    form = {"benchmark": "toy/never", "episodes": 1, "delays": "0,2,9", "executes": [2, 15], "real_time_chunking": True}
    group = launch_delay_sweep(form | {"policies": ["flow"]})
    cells = [(run.params["mode"][:4], run.params["execute"], run.params["delay"]) for run in group.runs.order_by("pk")]
    assert cells == [(mode, *pair) for mode in ("rece", "real") for pair in [(2, 0), (2, 2), (15, 0)]]
    with pytest.raises(BadParameters, match="delays: No pair"):
        launch_delay_sweep(form | {"policies": ["flow"], "delays": "9"})

    with external_server(lambda request: {"actions": np.zeros((8, 2))}) as (url, _):
        answer = member.post("/api/v1/delay-sweeps", form | {"policies": [url], "executes": "2"}, "application/json")
        runs = [work(run) for run in group.runs.model.objects.filter(pk__in=[each["id"] for each in answer.json()])]
    assert "data-curves" in member.get(f"/groups/{runs[0].group_id}/").text
    (chart,) = member.get(f"/groups/{runs[0].group_id}/charts").json()["charts"]
    assert [(line["name"], line["x"], line["y"]) for line in chart["series"]] == [(url, [0, 2], [0, 0])]
