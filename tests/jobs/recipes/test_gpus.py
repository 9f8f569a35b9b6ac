"""Which GPUs a recipe's run reserves, and which cannot serve it."""

import sys

import pytest

from jobs.errors import BadParameters
from jobs.kinds.evaluate.ray_tracing import lacks_rt_cores
from jobs.launch.launching import launch
from jobs.models import Output, Worker
from jobs.queue import scheduling
from jobs.recipes import commands, config
from rollyard import devices
from tests.jobs.recipes.setting_up import EYES, TOOL
from tests.support.helpers import next_run, work


@pytest.fixture(autouse=True)
def recipes(records, set_up):
    python = {"python": sys.executable}
    set_up({"eyes": EYES}, lerobot=python, behavior=python, tool=TOOL, judge=python | {"evaluate": {"command": ["a"]}})
    Output.objects.create(kind="dataset", name="data", ready=True)


def worker(name, *gpus):
    listed = [{"index": index, "name": each, "megabytes": 81920, "egl": index} for index, each in enumerate(gpus)]
    capabilities = [("recipe", "behavior"), ("recipe", "judge")]
    return Worker.objects.create(name=name, slots=2, gpus=listed, capabilities=capabilities)


def test_lerobot_on_several_hosts_takes_one_gpu_of_each_and_starts_a_process_for_each_that_it_is_given():
    lerobot, other = (launch("train", {"recipe": name, "dataset": "data", "hosts": 2}) for name in ("lerobot", "tool"))
    assert [run.spec.wants_all_gpus(run) for run in (lerobot, other)] == [False, True]
    recipe = config.find("lerobot", "train")
    for command in (recipe.train.command, recipe.train.resume):
        assert "--processes=4" in commands.invocation(recipe, command, {"gpus": 4}).arguments


def test_a_model_that_trains_on_one_device_reserves_no_more():
    with pytest.raises(BadParameters, match="gpus: This run can use at most 1"):
        launch("train", {"dataset": "data", "preset": "act", "gpus": 4})
    assert launch("train", {"dataset": "data", "preset": "base", "gpus": 4}).gpus == 4


def test_isaac_sim_waits_for_a_worker_with_rt_cores_and_says_so():
    form = {"policy": "zero", "tasks": "radio"}
    run, compute = launch("evaluate", form | {"recipe": "behavior"}), worker("compute", "NVIDIA H100 80GB HBM3")
    mixed = worker("mixed", "NVIDIA L40S", "NVIDIA A100-SXM4-80GB")
    assert next_run(compute) is next_run(mixed) is None
    assert scheduling.queued_for(run) == "a worker with RT cores in all its GPUs"
    assert next_run(worker("graphics", "NVIDIA L40S")) == run
    other = launch("evaluate", form | {"recipe": "judge"})
    assert next_run(compute) == other


def test_only_gpus_that_are_known_to_lack_rt_cores_are_ruled_out():
    without = ["NVIDIA A100-PCIE-40GB", "NVIDIA H200 NVL", "NVIDIA GH200 480GB", "NVIDIA B200", "Tesla V100S-PCIE-32GB"]
    others = ["NVIDIA RTX A1000", "NVIDIA RTX A3000", "NVIDIA A10G", "NVIDIA A40", "Tesla T4", "NVIDIA TITAN RTX"]
    assert [name for name in without + others if lacks_rt_cores(name)] == without


@pytest.mark.ci
@pytest.mark.parametrize(("one_per_host", "asked", "processes"), [(True, None, 1), (True, 8, 8), (False, None, 8)])
def test_a_run_that_sees_all_gpus_trains_on_as_many_as_on_a_worker(
    home, runs_in_process, set_up, monkeypatch, one_per_host, asked, processes
):
    train = {"command": ["-c", "exit('On {gpus} GPUs')"], "output": "out", "one_gpu_per_host": one_per_host}
    set_up({"eyes": EYES}, tool=TOOL | {"train": train})
    run = launch("train", {"recipe": "tool"}, inline=True)
    run.update(gpus=asked or 0)
    monkeypatch.setattr(devices, "gpus_given", lambda: 8)
    assert f"On {processes} GPUs" in work(run).error
