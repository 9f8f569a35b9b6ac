"""Which row a pushed run joins."""

import copy
import json
import shutil

import pytest

from jobs.launch import row_actions
from jobs.models import Checkpoint, Output, Run
from jobs.push import identity
from jobs.results.episode_sets import NamedSet
from jobs.storage import storage
from policies.serving.layouts import LAYOUTS
from rollyard import pushing
from tests.support.helpers import run_now, work
from tests.support.pushing import as_another_run, bundle_of
from tests.support.uploading import signed_in, write_files

SPECS = {"cameras": [], "state": {"names": ["x"]}, "action": {"names": ["dx"]}, "control_dt": 0.05}
SCALE = {"q01": [0.0], "q99": [1.0]}
RECIPE = {"backend": "recipe", "recipe": "tool", "config": {"gain": 1}, "mapping": LAYOUTS["libero"].model_dump()}
CONTROLLER = {
    "backend": "controller",
    "config": {"vlm": "a/b", "image_size": 16, "question": "?", "layer": None, "pooling": "last", "perceive_every": 4},
    "specs": SPECS,
    "names": ["cube"],
}
HEAD = {
    "backend": "correction",
    "config": {"architecture": "mlp", "width": 8, "depth": 1},
    "base": {"name": "base", "identity": "", "horizon": 8, "latent_width": 0},
    "specs": SPECS,
    "cameras": [],
    "state": SCALE,
    "action": SCALE,
}
LARGE = bytes(2**21)


def stored(info, files, parent=None):
    name = f"checkpoint-{Checkpoint.objects.count()}"
    write_files(storage().local_path(name), files | {"checkpoint.json": json.dumps(info).encode()})
    return Checkpoint.objects.create(name=name, path=name, bytes=0, step=0, colour=0, info_json=info, parent=parent)


def hash_of(*arguments):
    return identity.weights_hash(stored(*arguments))


def test_the_hash_covers_every_byte_and_setting_that_changes_an_action_and_no_bookkeeping(home):
    files = {"weights/model": LARGE + b"a", "weights/norm_stats.json": b"1"}
    usual = hash_of(RECIPE, files)
    assert usual == hash_of(RECIPE | {"step": 7, "lineage": {"run": 3}}, files | {"training_profile.npz": b""})
    assert hash_of(RECIPE | {"file": "a.pt"}, {"weights/a.pt": b"1"}) == hash_of(
        RECIPE | {"file": "b.pt"}, {"weights/b.pt": b"1"}
    )
    base, other_base = stored(RECIPE, files), stored(RECIPE, files | {"weights/model": b""})
    renamed = HEAD | {"base": HEAD["base"] | {"name": "other"}}
    assert hash_of(HEAD, {"head": b"1"}, base) == hash_of(renamed, {"head": b"1"}, stored(RECIPE, files))
    unlike = [
        usual,
        hash_of(RECIPE, files | {"weights/model": LARGE + b"b"}),
        hash_of(RECIPE, files | {"weights/norm_stats.json": b"2"}),
        hash_of(RECIPE | {"mapping": LAYOUTS["droid"].model_dump()}, files),
        hash_of(RECIPE | {"config": {"gain": 2}}, files),
        hash_of(HEAD, {"head": b"1"}, base),
        hash_of(HEAD, {"head": b"1"}, other_base),
        hash_of(HEAD | {"action": SCALE | {"q99": [2.0]}}, {"head": b"1"}, base),
        hash_of(CONTROLLER, {"controller.npz": b"1"}),
        hash_of(CONTROLLER, {"controller.npz": b"1", "adapter/weights": b"1"}),
        hash_of(CONTROLLER | {"config": CONTROLLER["config"] | {"vlm": "c/d"}}, {"controller.npz": b"1"}),
    ]
    assert len(set(unlike)) == len(unlike)
    shutil.rmtree(storage().local_path("checkpoint-0"))  # lost files hide no other checkpoint
    Checkpoint.objects.update(files_hash="")
    assert identity.checkpoint_with(usual, "checkpoint-0").name == "checkpoint-1"
    server = Checkpoint(info_json={"backend": "server", "config": {"url": "ws://a", "protocol": "", "layout": None}})
    assert not identity.has_weights(Checkpoint(info_json=HEAD, path="head", parent=server))


@pytest.mark.postgresql
def test_the_hash_is_the_same_in_every_database(home):
    """PostgreSQL's JSON returns -0.0 as 0.0, and 1e16 as a whole number."""
    written = stored(RECIPE | {"config": {"shift": -0.0, "limit": 1e16}}, {"weights/model": b"1"})
    as_returned = hash_of(RECIPE | {"config": {"shift": 0.0, "limit": 10**16}}, {"weights/model": b"1"})
    assert identity.weights_hash(written) == identity.weights_hash(Checkpoint.objects.get(pk=written.pk)) == as_returned


@pytest.mark.ci
def test_a_run_joins_a_row_by_its_weights_and_never_by_its_name(link, example_plug_in, tmp_path):
    run_now("collect", benchmark="toy/point", episodes=3, name="data")
    for name, steps in (("ours", 2), ("other", 3)):
        run_now("train", dataset="data", preset="linear", steps=steps, batch_size=4, name=name)
    bundle, local = bundle_of(tmp_path, "ours"), run_now("evaluate", policy="ours", benchmark="toy/point", episodes=2)
    for model in (Checkpoint, Output):  # the dashboard has these names the other way round
        for old, new in (("ours", "renamed"), ("other", "ours")):
            model.objects.filter(name=old).update(name=new)
    local.update(policy="renamed")

    def push(bundle, user="mia"):
        return Run.objects.get(pk=pushing.send(signed_in(user), bundle)["run_id"])

    run = push(bundle)
    assert (run.policy, run.checkpoint, run.params["policy"]) == ("renamed", local.checkpoint, "renamed")
    Run.objects.filter(pk=local.pk).update(archived=True)
    run_now("evaluate", policy="zero", benchmark="toy/point", episodes=4)
    (completion,) = row_actions.complete(run, NamedSet.parse("0:0-3"), None).runs.all()
    assert work(completion).checkpoint == run.checkpoint

    info = copy.deepcopy(local.checkpoint.info_json)
    info["transforms"]["action"]["q99"][0] += 1
    Checkpoint.objects.filter(name="renamed").update(info_json=info)  # the same weights, normalised otherwise
    first, second = push(as_another_run(bundle)), push(as_another_run(bundle), "ada")
    assert first.policy == "ours (pushed)" and first.checkpoint == second.checkpoint and first.policy_is_elsewhere
