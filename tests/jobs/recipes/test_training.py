"""Recipes with a real external process: training, resuming, registering and serving."""

import json

import numpy as np
import psutil
import pytest
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from safetensors.numpy import save_file

from jobs.catalog.deletion import Deletion
from jobs.errors import BadParameters
from jobs.launch.launching import launch
from jobs.models import Checkpoint, Dataset, Run
from jobs.queue import lifecycle
from jobs.recipes import statistics
from jobs.storage import storage
from rollyard.policy.mapping import ObservationMapping
from rollyard.recording import Recording
from tests.jobs.recipes.setting_up import EYES, TOOL
from tests.support.helpers import alive, command_of, run_now, run_processes, serving, wait_until, work, workers


@pytest.fixture
def mean(home, set_up):
    """Of the dataset's labels."""
    set_up({"eyes": EYES}, tool=TOOL)
    run_now("collect", benchmark="toy/point", episodes=4, frame_stride=1, name="points")
    episodes = Dataset.objects.get().ordered_episodes()
    return np.concatenate([Recording(storage().local_path(each.path)).labels for each in episodes]).mean(0)


def start(**params):
    return launch("train", {"recipe": "tool", "dataset": "points", "name": "m", **params}, inline=True)


def tools():
    return [each for each in run_processes() if "external_tool.py" in command_of(each)]


def names(run):
    return list(run.checkpoints.order_by("step").values_list("name", flat=True))


def experiment(folder, steps, state=((0, 0, 0), (1, 1, 0))):
    for step in steps:
        (assets := folder / f"step_{step}/assets/robot").mkdir(parents=True)
        spread = {"mean": [0] * 3, "std": [1] * 3, "q01": state[0], "q99": state[1]}
        (assets / "norm_stats.json").write_text(json.dumps({"norm_stats": {"state": spread, "actions": spread}}))
        (folder / f"step_{step}/mean.txt").write_text(f"{step / 100} 0")
        (folder / f"step_{step}/done").touch()
    return folder


def test_a_recipe_goes_from_dataset_to_a_ranked_checkpoint(mean, member, set_up):
    note = "two words; $(touch x) {work} 'q'"
    run = work(start(note=note, tags="a b", loud=True, gain=0.5))
    assert (run.status, run.error, run.result["loss"]) == ("succeeded", "", 0.1667)
    said = run.log.get(text__startswith="arguments").text
    assert said.endswith(f'"--steps=6", "--note={note}", "--tag", "a", "--tag", "b", "--loud"] secrets []')
    assert names(run) == ["m@2", "m@4", "m"]
    assert set(run.metrics.values_list("name", flat=True)) == {"loss", "gain"}
    assert run.warnings == ["The trainer reported NaN or infinity for gain."]
    checkpoint = Checkpoint.objects.get(name="m")
    files = {name for name, _ in storage().files_in(checkpoint.path)}
    assert files == {"checkpoint.json", "training_profile.npz", "weights/done", "weights/mean.txt"}
    assert not storage().local_path(f"runs/{run.pk}/work").exists()
    stored = json.loads((storage().local_path(checkpoint.path) / "checkpoint.json").read_text())
    assert ObservationMapping(**stored["mapping"]) == ObservationMapping(name="eyes", **EYES)

    set_up({"eyes": EYES | {"image_size": 99}}, tool=TOOL)  # the checkpoint keeps the mapping that it was made with
    evaluation = run_now("evaluate", policy="m", benchmark="toy/point", episodes=2, execute=3)
    assert (evaluation.status, evaluation.result["errors"], evaluation.execution, evaluation.repeatable) == (
        "succeeded",
        0,
        {},
        False,
    )
    assert {each["verdict"] for each in evaluation.preflight} == {"ok"}
    recording = Recording(storage().local_path(evaluation.episodes.first().path))
    np.testing.assert_allclose(recording.actions[0], 0.5 * mean, rtol=1e-5)
    assert recording.column("offset")[:4].tolist() == [0, 1, 2, 0]
    argument = f"--out={storage().local_path(checkpoint.path)}/weights"
    assert not alive(each for each in psutil.process_iter() if argument in command_of(each))

    pages = [
        f"/runs/{run.pk}/",
        f"/checkpoints/{checkpoint.pk}/",
        f"/leaderboards/{evaluation.benchmark_id}/",
        "/checkpoints/",
    ]
    for address in [*pages, f"/launch/train/?clone={run.pk}", f"/curves/data?run={run.pk}", f"/runs/{run.pk}/download"]:
        assert member.get(address).status_code == 200, address
    with pytest.raises(BadParameters, match="an external tool's model"):
        launch("train", {"dataset": "points", "init_from": "m"})

    with serving("serve_policy", "m") as port:
        request = {
            "observation/image": np.zeros((32, 32, 3), np.uint8),
            "observation/state": np.zeros(2),
            "prompt": "do",
        }
        with pytest.raises(RuntimeError):
            WebsocketClientPolicy("127.0.0.1", port).infer(request)  # the tool's server refuses this prompt
        reply = WebsocketClientPolicy("127.0.0.1", port).infer(request | {"prompt": "do it"})
        np.testing.assert_allclose(reply["actions"][0], 0.5 * mean, rtol=1e-5)

    set_up()
    assert "cannot be served here" in run_now("evaluate", policy="m", benchmark="toy/point", episodes=1).error


def test_a_killed_trainer_resumes_and_a_half_written_checkpoint_is_never_registered(mean):
    run = start(pause_at=4, validate_on="toy/point")
    with workers(run):
        wait_until(lambda: run.metrics.filter(step=4).exists() and names(run))
        assert names(run) == ["m@2"]
        tools()[0].kill()
    assert (run.status, names(run)) == ("succeeded", ["m@2", "m@4", "m"])
    assert run.log.filter(text="Resuming from step 2").exists()
    assert list(run.metrics.filter(name="loss").order_by("step").values_list("step", flat=True)) == [1, 2, 3, 4, 5, 6]
    assert set(Run.objects.filter(split="validation").values_list("policy", flat=True)) == set(names(run))


@pytest.mark.usefixtures("runs_in_process")
def test_a_failure_names_its_cause_and_cancelling_ends_the_trainer(mean, set_up):
    failed = work(start(fail_at=3))
    assert (failed.error, names(failed)) == ("Mean exited with status 1.\nMemoryError: the GPU is full", ["m@2"])
    with pytest.raises(BadParameters, match="already a checkpoint named 'm@2'"):
        start()
    paused = start(pause_at=2, name="other")
    with workers(paused):
        wait_until(paused.metrics.exists)
        (trainer,) = tools()
        lifecycle.cancel(paused)
    assert not alive([trainer])
    assert "without leaving a checkpoint" in work(start(steps=1, name="short")).error
    set_up({"eyes": EYES}, tool=TOOL | {"python": "/no/such/python"})
    assert "needs the interpreter /no/such/python" in work(start(name="lost")).error


def test_two_hosts_find_each_other(mean):
    run = start(hosts=2)
    with workers(run, 2):
        pass
    assert (run.status, names(run)) == ("succeeded", ["m@2", "m@4", "m"])
    assert run.log.filter(text="met rank 1").count() == 1


@pytest.mark.usefixtures("runs_in_process")
def test_an_experiment_is_registered_whole_and_its_statistics_reach_the_preflight(mean, set_up, tmp_path):
    set_up({"eyes": EYES}, tool=TOOL | {"checkpoints": TOOL["checkpoints"] | {"statistics": "openpi"}})
    folder = experiment(tmp_path / "exp", [10, 9], state=((5, 0, 0), (6, 1, 0)))
    (folder / "step_11").mkdir()
    run = run_now("register", recipe="tool", path=str(folder), gain=2)
    assert (run.status, names(run), run.warnings) == ("succeeded", ["exp@9", "exp"], [])
    with (folder / "step_9/mean.txt").open("r+") as source:  # in place, as a trainer may write it
        source.write("0.55")
    evaluation = run_now("evaluate", policy="exp@9", benchmark="toy/point", episodes=1)
    np.testing.assert_allclose(Recording(storage().local_path(evaluation.episodes.get().path)).actions[0], [0.18, 0])
    checks = {each["name"]: each for each in evaluation.preflight}
    assert (checks["State size"]["verdict"], checks["State range"]["verdict"]) == ("ok", "suspect")
    assert "x is 0, and ran from 5 to 6" in checks["State range"]["detail"]

    one = run_now("register", recipe="tool", path=str(folder / "step_9"), dataset="points", name="linked")
    assert [(each.step, each.dataset.name) for each in one.checkpoints.all()] == [(9, "points")]
    Deletion([run, one]).carry_out()
    assert (folder / "step_9/mean.txt").read_text() == "0.55 0"
    refused = {tmp_path: "There is a checkpoint in", folder / "step_11": "no checkpoint with done in it"}
    for path, cause in [*refused.items(), (tmp_path / "none", "There is no folder")]:
        with pytest.raises(BadParameters, match=cause):
            launch("register", {"recipe": "tool", "path": str(path)})


def test_statistics_are_read_as_each_tool_writes_them_or_refused_with_the_cause(tmp_path):
    arrays = {"observation.state.mean": [1, 2], "observation.state.std": [1, 0], "action.min": [-1], "action.max": [3]}
    file = tmp_path / "policy_preprocessor_step_3_normalizer_processor.safetensors"
    save_file({name: np.float32(values) for name, values in arrays.items()}, file)
    found = statistics.read("lerobot", tmp_path).model_dump()
    assert found == {"state": {"low": (-2, 2), "high": (4, 2)}, "action": {"low": (-1,), "high": (3,)}}
    file.write_bytes(b"damaged")
    for style, cause in [("lerobot", "cannot be read"), ("openpi", "no files like assets")]:
        with pytest.raises(statistics.StatisticsError, match=cause):
            statistics.read(style, tmp_path)
