"""A recipe's export: its size, and when one that exists is used again."""

from pathlib import Path

import h5py
import pytest

from jobs.catalog.deletion import Deletion
from jobs.errors import BadParameters
from jobs.launch.launching import launch
from jobs.models import Dataset, LogLine, Run
from jobs.queue import claims, lifecycle
from jobs.storage import paths, storage
from jobs.storage.tidying import tidy
from tests.jobs.recipes.setting_up import EYES, TOOL
from tests.support.export_fixtures import dataset, make
from tests.support.helpers import run_now, wait_until, work, workers

# It notes what it was given, and then ruins that in place.
SPOILER = (
    "import h5py, pathlib, sys; data, out = map(pathlib.Path, sys.argv[1:]); (out / 'step_1').mkdir(parents=True); "
    "(out / 'step_1/done').write_text(str(h5py.File(data)['data/demo_0/obs/top_image'].shape)); "
    "data.open('r+b').write(bytes(99))"
)
RECIPE = TOOL | {
    "parameters": {"side": {"type": "integer"}, "gain": TOOL["parameters"]["gain"]},
    "train": {
        "dataset": {"format": "hdf5", "at": "data.hdf5", "image_size": "{side}"},
        "command": ["-c", SPOILER, "{dataset}", "{work}/out"],
        "output": "out",
    },
}


@pytest.fixture(autouse=True)
def data(home, set_up):
    set_up({"eyes": {key: value for key, value in EYES.items() if key != "image_size"}}, tool=RECIPE)
    return dataset("data", make([3, 2], {"top": (8, 12)}))


def start(name=None, **params):
    return launch("train", {"recipe": "tool", "dataset": "data", "name": name, **params}, inline=True)


def given(run):
    assert (run.status, run.error) == ("succeeded", "")
    return (storage().local_path(run.checkpoints.first().path) / "weights/done").read_text()


def exports():
    return list(Run.objects.filter(kind="export").order_by("pk"))


@pytest.mark.usefixtures("runs_in_process")
def test_an_export_is_written_again_only_if_it_differs_or_is_damaged(data, set_up):
    assert given(work(start())) == "(3, 8, 12, 3)"
    [first] = exports()
    assert tidy().set_aside == []
    assert (given(work(start(cameras="top"))), exports()) == ("(3, 8, 12, 3)", [first])

    resized = work(start(side=16))
    assert (given(resized), len(exports())) == ("(3, 16, 16, 3)", 2)
    info = resized.checkpoints.first().info
    assert (info.mapping.image_size, info.specs) == (16, data.typed_specs)

    with h5py.File(first.result["path"], "r+") as file:
        file["data/demo_0/actions"][0] = 0
    assert (given(work(start())), len(exports())) == ("(3, 8, 12, 3)", 3)
    Path(exports()[1].result["path"]).unlink()
    assert (given(work(start(side=16))), len(exports())) == ("(3, 16, 16, 3)", 4)

    Deletion([*Run.objects.filter(kind="train"), Dataset.objects.get()]).carry_out()
    dataset("data", make([5], {"top": (8, 12)}))
    assert given(work(start())) == "(5, 8, 12, 3)"
    set_up({"eyes": EYES}, tool=RECIPE)
    with pytest.raises(BadParameters, match=r"frames of 32 pixels.* frames of 16"):
        start(side=32)


@pytest.mark.usefixtures("runs_in_process")
def test_a_queued_export_needs_no_second_slot_and_a_retry_outlives_its_deletion(set_up):
    queued = launch("export", {"dataset": "data", "format": "hdf5"}, inline=True)
    set_up({"eyes": EYES}, tool=RECIPE | {"train": RECIPE["train"] | {"command": ["-c", "exit(1)"]}})
    run = work(start())
    assert (run.status, [(each, each.status) for each in exports()]) == ("failed", [(queued, "succeeded")])
    Deletion([queued]).carry_out()
    assert not storage().exists(paths.run_folder(queued.pk))
    set_up({"eyes": EYES}, tool=RECIPE)
    lifecycle.retry(run)
    assert (given(work(run)), exports()) == ("(3, 8, 12, 3)", [])


@pytest.mark.usefixtures("runs_in_process")
def test_a_folder_is_reused_whatever_defaults_were_spelt_out_until_it_gains_a_file(set_up):
    wanted = {"format": "lerobot", "version": "v3.0"}
    command = ["-c", "import sys; open(sys.argv[1]); sys.exit('found it')", "{dataset}/meta/info.json"]
    set_up({"eyes": EYES}, tool=RECIPE | {"train": {"dataset": wanted, "command": command, "output": "out"}})
    mine = run_now("export", dataset="data")
    assert (work(start()).error.splitlines()[-1], exports()) == ("found it", [mine])
    Path(mine.result["path"], "meta/norm_stats.json").touch()
    assert (work(start()).error.splitlines()[-1], len(exports())) == ("found it", 2)


def test_two_trainings_wait_for_a_running_export_and_write_one_when_it_is_cancelled():
    running = launch("export", {"dataset": "data", "format": "hdf5"}, inline=True)
    assert claims.claim_next(running.pk, "elsewhere/1")
    one, other = start("one"), start("other")
    with workers(one), workers(other):
        wait_until(lambda: Run.objects.filter(kind="train", status="running").count() == 2)
        wait_until(LogLine.objects.filter(text__startswith=f"Waiting for run {running.pk}").exists)
        lifecycle.cancel(running)
    assert [each.status for each in exports()] == ["cancelled", "succeeded"]
    assert given(one) == given(other) == "(3, 8, 12, 3)"
    assert LogLine.objects.filter(text__startswith="Reusing the export").count() == 1
