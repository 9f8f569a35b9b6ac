"""The recipe and its shims against a real OpenPI checkout: ROLLYARD_OPENPI=/path/to/openpi bin/test -m slow."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from jobs.models import Checkpoint, Dataset
from jobs.recipes import commands, config
from jobs.storage import storage
from rollyard.policy.external import ExternalInfo
from rollyard.policy.mapping import ObservationMapping
from rollyard.recording import Recording
from rollyard.specs import Specs
from tests.jobs.recipes.setting_up import HERE
from tests.support.helpers import closed_port, listens, run_now, wait_until
from tests.support.peers.small_openpi import IMAGE_TOKENS, killed_after_its_first_save, small_checkout

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("openpi")]

MIRRORED = {
    "cameras": [{"key": "observation/image", "position": 0}, {"key": "observation/wrist_image", "position": 1}],
    "state": [{"key": "observation/state"}],
    "prompt": "prompt",
    "orientation": "mirrored",
}


@pytest.fixture
def checkout(home, set_up, tmp_path):
    checkout = small_checkout("ROLLYARD_OPENPI", tmp_path)
    set_up({"mirrored": MIRRORED}, openpi=checkout.recipe)
    assert run_now("collect", benchmark="metaworld/reach", episodes=2, name="reaches").status == "succeeded"
    return checkout


def test_the_form_gives_openpis_own_lora_config_and_its_loader_reads_our_pixels(checkout, tmp_path):
    export = Path(run_now("export", dataset="reaches", version="v2.1").result["path"])
    (tmp_path / "data/rollyard").mkdir(parents=True)
    (tmp_path / "data/rollyard/dataset").symlink_to(export)
    dataset = Dataset.objects.get()
    form = {"config": "pi05_libero", "lora": True, "fsdp_devices": 4, "base_weights": "gs://ours/params", "steps": 500}
    mapping = ObservationMapping(name="mirrored", **MIRRORED)
    info = ExternalInfo(recipe="openpi", config=form, mapping=mapping, specs=Specs(**dataset.specs))
    lent = commands.invocation(config.find("openpi", "train"), ["rollyard.shims.lend"], {}).environment
    arguments = [
        checkout.python,
        HERE / "openpi_config_check.py",
        info.model_dump_json(),
        tmp_path,
        tmp_path / "row.npz",
    ]
    said = subprocess.check_output(arguments, env=lent | {"HF_LEROBOT_HOME": str(tmp_path / "data")}, text=True)
    assert json.loads(said.splitlines()[-1]) == {
        "variants": ["gemma_2b_lora", "gemma_300m_lora"],
        "frozen_as_in_their_lora": True,
        "masks": [True, True, False],
        "rest": [None, 4, "gs://ours/params", 50],
    }
    row, first = np.load(tmp_path / "row.npz"), Recording(storage().local_path(dataset.ordered_episodes()[0].path))
    for slot, camera in (("base_0_rgb", "corner"), ("left_wrist_0_rgb", "wrist")):
        np.testing.assert_array_equal(row[slot], dict(first.frames(camera))[4][:, ::-1])
    np.testing.assert_array_equal(row["actions"][:, :4], first.labels[4:14])
    np.testing.assert_array_equal(row["state"][: first.specs.state.size], first.states[4])


def test_the_debug_model_trains_and_the_shim_equals_openpis_own_infer(checkout, tmp_path):
    form = {"config": "debug_pi05", "steps": 2, "batch_size": 1, "horizon": 4, "num_workers": 1, "layout": "mirrored"}
    training = run_now("train", recipe="openpi", dataset="reaches", name="pi", **form)
    assert (training.status, training.error, training.warnings) == ("succeeded", "", [])
    assert list(training.metrics.filter(name="loss").values_list("step", flat=True)) == [0, 1]
    checkpoint = Checkpoint.objects.get(name="pi")
    assert len(checkpoint.info_json["statistics"]["action"]["low"]) == 4

    run = run_now("evaluate", policy="pi", benchmark="metaworld/reach", episodes=1, max_steps=4, timeout=900)
    assert (run.status, run.result["errors"], run.repeatable) == ("succeeded", 0, True)
    recorded = Recording(storage().local_path(run.episodes.get().path))
    noise = np.random.default_rng(recorded.info.key.noise_key(0)).standard_normal((4, 32), np.float32)
    image, wrist = (next(recorded.frames(camera))[1][:, ::-1] for camera in ("corner", "wrist"))
    case = tmp_path / "case.npz"
    np.savez(case, image=image, wrist_image=wrist, state=recorded.states[0], prompt=recorded.info.prompt, noise=noise)
    with closed_port() as port:
        weights = storage().local_path(checkpoint.path) / "weights"
    command = [checkout.python, HERE / "openpi_own_infer.py", weights, case, str(port)]
    with subprocess.Popen(command, env=checkout.variables, stdout=subprocess.PIPE, text=True) as theirs:
        try:
            assert "serving\n" in iter(theirs.stdout.readline, "")
            own = np.load(case)
            np.testing.assert_array_equal(recorded.stream("chunk")[1][0], own["actions"][:, :4].astype(np.float32))
            assert (
                2 * IMAGE_TOKENS < own["mask"].sum() < len(own["mask"]) - IMAGE_TOKENS and own["outputs"].shape[1] == 64
            )
            pooled = own["outputs"][own["mask"]].mean(0)
            assert (
                np.abs(recorded.stream("prefix_z")[1][0] - pooled).max()
                < 0.1 * np.abs(own["outputs"].mean(0) - pooled).max()
            )

            wait_until(lambda: listens(port))
            stock = run_now(
                "evaluate",
                policy=f"ws://127.0.0.1:{port}",
                benchmark="metaworld/reach",
                episodes=1,
                max_steps=4,
                timeout=900,
            )
            assert (stock.status, stock.result["errors"], stock.repeatable) == ("succeeded", 0, False)
        finally:
            theirs.kill()


def test_lora_trains_only_its_adapters_and_goes_on_from_its_last_save_when_killed(checkout, tmp_path):
    form = {"lora": True, "batch_size": 2, "num_workers": 0, "layout": "mirrored"}
    training = killed_after_its_first_save(checkout, recipe="openpi", dataset="reaches", **form)
    base = tmp_path / "downloads/openpi-assets/checkpoints/pi05_base/params"
    saved = [storage().local_path(each.path) / "weights/params" for each in training.checkpoints.order_by("step")]
    found = json.loads(checkout.run(HERE / "openpi_changed_weights.py", base, *saved).splitlines()[-1])
    in_base, between_saves = ({name: moved for name, moved in each.items() if "/llm/" in name} for each in found)
    assert in_base and not any(in_base.values())
    assert {"lora" in name for name, moved in between_saves.items() if moved} == {True}

    run = run_now("evaluate", policy="pi", benchmark="metaworld/reach", episodes=1, max_steps=4, timeout=900)
    assert (run.status, run.result["errors"]) == ("succeeded", 0)
