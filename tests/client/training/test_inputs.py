"""What `init` and `log` make of what they are given."""

import argparse
import gc
import json
import weakref
from collections import UserDict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

import rollyard
from rollyard.training import cluster
from rollyard.training.config import plain_config
from rollyard.training.values import ValueReader


@dataclass
class Optimizer:
    lr: float = 0.001
    betas: tuple = (0.9, 0.99)


class Unresolvable(UserDict):
    def __getitem__(self, key):
        return 1 / self.data[key]


def test_a_config_of_any_shape_becomes_json():
    namespace = argparse.Namespace(optimizer=Optimizer(), out=Path("runs/a"), clip=float("inf"), act=torch.nn.ReLU)
    more = {"width": np.int64(3), "device": torch.device("cpu"), "table": np.zeros((99, 99)), 1: object()}
    assert json.loads(json.dumps(plain_config({"args": namespace, "lazy": Unresolvable(a=2, b=0), **more}))) == {
        "args": {"optimizer": {"lr": 0.001, "betas": [0.9, 0.99]}, "out": "runs/a", "clip": "inf", "act": "ReLU"},
        "lazy": {"a": 0.5, "b": "<ZeroDivisionError>"},
        "width": 3,
        "device": "cpu",
        "table": "<array of shape (99, 99)>",
        "1": "<object>",
    }
    with pytest.raises(rollyard.RollyardError, match="limited to 5,000 values"):
        plain_config(dict.fromkeys(range(6000)))


def test_secrets_leave_a_config_and_settings_stay():
    settings = {"max_tokens": 5, "tokenizer": "gpt2", "eos_token": "</s>", "image_key": "front", "use_auth_token": True}
    secrets = {"hf_token": "s3cr3t", "wandb": {"key": "s3cr3t"}, "db": ["pg://me:s3cr3t@host/x"], "password": 1234}
    converted = plain_config(settings | secrets | {"credentials": {"id": "s3cr3t"}})
    assert converted.items() >= settings.items() and "s3cr3t" not in str(converted) and converted["password"] == "***"


def read(values, step=None):
    told = []
    return *ValueReader(lambda _, text: told.append(text), lambda _, text: told.append(text)).read(values, step), told


def test_numbers_of_every_library_are_read_and_no_graph_is_held():
    loss = (torch.ones(2, requires_grad=True) * 2).sum()
    alive = weakref.ref(loss)
    found = read({"a": loss, "b": {"c": np.float32(0.5), "d": {0: True}}, "e": np.array([3])}, torch.tensor(7))
    del loss
    gc.collect(0)
    assert found == ({"a": 4.0, "b/c": 0.5, "b/d/0": 1.0, "e": 3.0}, 7, []) and alive() is None


@pytest.mark.parametrize("junk", ["0.5", np.str_("1"), None, [1], np.zeros(3), torch.zeros(2), 1j, 10**400])
def test_junk_is_reported_and_costs_no_other_value(junk):
    values, _, (message,) = read({"bad": junk, "good": 1})
    assert values == {"good": 1} and "'bad' is not logged" in message


def test_awkward_names_stay_apart_and_storable():
    values, *_ = read({f"{'x' * 60}{middle}{'y' * 60}": 1 for middle in "ab"} | {"a\0\ud800": 1, "": 1})
    assert len(values) == 4 and all(name.isprintable() and 0 < len(name) <= 100 for name in values)


@pytest.mark.parametrize(
    ("variables", "writes"),
    [
        ({"RANK": "1"}, False),
        ({"RANK": "1", "SLURM_PROCID": "0"}, False),
        ({"RANK": "0", "SLURM_PROCID": "3"}, True),
        ({"RANK": "-1", "LOCAL_RANK": "-1"}, True),
        ({"LOCAL_RANK": "1", "SLURM_PROCID": "0"}, False),
        ({"SLURM_PROCID": "2", "LOCAL_RANK": "0"}, False),
        ({"OMPI_COMM_WORLD_RANK": "1", "SLURM_PROCID": "0"}, False),
    ],
)
def test_only_rank_zero_writes(variables, writes, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert cluster.should_write() == writes


def test_another_rank_needs_no_dashboard(monkeypatch, spool):
    monkeypatch.setenv("RANK", "1")
    with rollyard.init() as run:
        run.log({"loss": 1})
        run.log_checkpoint("missing.pt", step=1)
        assert (run.id, run.url, run.evaluate(object, "toy/point", step=1)) == (None, None, None)
    assert not spool.exists()
