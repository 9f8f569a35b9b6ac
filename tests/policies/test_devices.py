"""Where our models compute, and how exactly. A slot is given a GPU here that neither framework can see."""

import os
import re
from contextlib import closing

import jax
import numpy as np
import pytest
import torch

from jobs.processes.servers import ServerFailed, start_policy_server
from policies.act import learner as act
from policies.checkpoint import load_model
from policies.controller.encoder import Encoder
from policies.controller.features import FeatureSpec
from policies.flow import learner as flow
from policies.reinforcement.chunks import ChunkActor
from policies.reinforcement.contract import Tuning
from policies.samples import observations
from rollyard import devices
from rollyard.errors import DeviceUnavailable
from tests.support.helpers import run_now
from tests.support.training import Observer, job_for

pytestmark = [
    pytest.mark.xdist_group("back ends"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="needs a host without a GPU"),
]
TUNING = Tuning(1e-4, 0.2)


@pytest.fixture(scope="module")
def checkpoints(tiny, point_demonstrations, tmp_path_factory):
    act.train(job_for(point_demonstrations[:4], tmp_path_factory.mktemp("act"), "act", 1), observer := Observer())
    return {"JAX": tiny.folders[-1], "torch": observer.folders[-1]}


@pytest.fixture(autouse=True)
def torch_settings(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(("framework", "trainer", "preset"), [("JAX", flow, "tiny"), ("torch", act, "act")])
def test_no_model_falls_back_to_the_cpu(
    framework, trainer, preset, checkpoints, point_demonstrations, tmp_path, monkeypatch
):
    monkeypatch.setenv(devices.GPUS_VARIABLE, "1")
    for use in (
        lambda: trainer.train(job_for(point_demonstrations[:4], tmp_path, preset, 1), Observer()),
        lambda: load_model(checkpoints[framework]),
        lambda: ChunkActor(checkpoints[framework], TUNING),
    ):
        with pytest.raises(DeviceUnavailable, match=f"given a GPU, but {framework} .* sees none"):
            use()


def test_a_vision_language_model_does_not_either(monkeypatch):
    monkeypatch.setenv(devices.GPUS_VARIABLE, "1")
    with pytest.raises(DeviceUnavailable):
        Encoder(FeatureSpec(vlm="never/loaded", image_size=32, question="where?", layer=None, pooling="last"))


def test_a_server_says_so_even_where_jax_skips_the_platform_that_it_was_told(tiny, monkeypatch):
    monkeypatch.setenv(devices.GPUS_VARIABLE, "1")
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    with closing(start_policy_server(tiny.folders[-1])) as server, pytest.raises(ServerFailed) as failure:
        server.url  # noqa: B018 (it waits for the server)
    assert re.search(r"given a GPU, but JAX .*pip install -r requirements-cuda\.txt", str(failure.value))


def test_the_run_fails_at_once_with_the_remedy(home, runs_in_process, monkeypatch):
    run_now("collect", benchmark="toy/point", episodes=2, name="points")
    monkeypatch.setattr(devices, "gpus_given", lambda: 1)
    run = run_now("train", dataset="points", preset="act", steps=1, name="never")
    assert run.status == "failed" and run.error.startswith("This run was given a GPU, but torch")
    assert run.items.get().attempts == 1


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "--xla_gpu_deterministic_ops=true"),
        ("--xla_dump_hlo_as_text", "--xla_dump_hlo_as_text --xla_gpu_deterministic_ops=true"),
        ("--xla_gpu_deterministic_ops=false", "--xla_gpu_deterministic_ops=false"),
    ],
)
def test_serving_asks_xla_for_determinism_and_keeps_the_users_flags(before, after, checkpoints, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", before)
    load_model(checkpoints["JAX"])
    assert os.environ["XLA_FLAGS"] == after


def test_serving_on_a_gpu_asks_torch_for_determinism(checkpoints, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.nn.Module, "to", lambda module, device: module)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    try:
        load_model(checkpoints["torch"])
        assert torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.benchmark
        assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
    finally:
        torch.use_deterministic_algorithms(False)


def test_grpo_turns_tf32_off_in_torch(checkpoints):
    torch.set_float32_matmul_precision("high")
    ChunkActor(checkpoints["torch"], TUNING)
    assert not torch.backends.cuda.matmul.allow_tf32 and not torch.backends.cudnn.allow_tf32


def test_grpo_compiles_every_product_in_full_precision_in_jax(checkpoints, point_demonstrations):
    """A CPU ignores the precision, so this reads the programs that a GPU would be given."""
    actor = ChunkActor(checkpoints["JAX"], TUNING)
    trainer, seen = actor._model, next(observations(point_demonstrations[0], ["front"]))
    inputs = {name: values[None] for name, values in actor._info.transforms.inputs(seen).items()}
    chains, state = np.zeros((1, *trainer._shape), np.float32), trainer._state
    with jax.default_matmul_precision("tensorfloat32"):
        programs = [
            trainer._sample.lower(state["params"], inputs, chains),
            trainer._score.lower(state["params"], inputs, chains),
            trainer._ascend.lower(state, inputs, chains, chains[:, 0, :, 0]),
        ]
    for program in programs:
        products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", program.as_text())
        assert products and all("HIGHEST" in each for each in products)
