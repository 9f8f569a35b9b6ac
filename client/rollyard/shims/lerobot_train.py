"""Runs LeRobot's own trainer, with a process for each GPU and with the dataset's cameras in its base's slots."""

import argparse
import json
import logging
import os
import socket
import sys
from pathlib import Path
from typing import Any

from lerobot.configs.policies import PreTrainedConfig
from lerobot.scripts import lerobot_train
from lerobot.utils.logging_utils import MetricsTracker

from rollyard import devices
from rollyard.shims.lerobot_cameras import camera_slots, rename_map

_NAMES = {"lr": "learning_rate", "update_s": "update_seconds", "dataloading_s": "loading_seconds"}
_make_policy = lerobot_train.make_policy


def _repeat_metrics(record: logging.LogRecord) -> bool:
    """With exact steps: LeRobot's log rounds 1,200 to 1K."""
    if not isinstance(record.msg, MetricsTracker):
        return True
    values = (f"{_NAMES.get(name, name)}={meter.avg:.6g}" for name, meter in record.msg.metrics.items())
    print(f"Step {record.msg.steps}: {', '.join(values)}", flush=True)
    return False


def _torchrun(processes: int) -> list[str]:
    """The command that starts this many copies of the shim on this host."""
    if "MASTER_PORT" not in os.environ:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]))
    return [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"),
        *(f"--nnodes={os.environ.get('WORLD_SIZE', '1')}", f"--node-rank={os.environ.get('RANK', '0')}"),
        *(f"--master-addr={os.environ['MASTER_ADDR']}", f"--master-port={os.environ['MASTER_PORT']}"),
        *("-m", "rollyard.shims.lerobot_train"),
    ]


def _cameras_in_slots(dataset: Path, base: str) -> dict[str, str]:
    features = json.loads((dataset / "meta/info.json").read_bytes())["features"]
    cameras = [key for key, each in features.items() if each["dtype"] in ("video", "image")]
    return rename_map(cameras, camera_slots(PreTrainedConfig.from_pretrained(base).input_features or {}))


def _make_policy_without_unfilled_slots(cfg: Any, **more: Any) -> Any:
    """Policies that take a prompt mask a camera that is missing. Any other, such as ACT, would fail on it."""
    if (filled := more.get("rename_map")) and not hasattr(cfg, "empty_cameras"):
        for slot in set(camera_slots(cfg.input_features)) - set(filled.values()):
            del cfg.input_features[slot]
    return _make_policy(cfg=cfg, **more)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--processes", type=int, default=1, help="on this host")
    ours, arguments = parser.parse_known_args()
    device = devices.torch_device()
    if ours.processes > 1:
        os.execv(sys.executable, [*_torchrun(ours.processes), *arguments])
    given = {name: value for name, _, value in (each.partition("=") for each in arguments)}
    more = {}
    if device.type == "cuda":  # a checkpoint that was saved on a CPU would keep the training there
        more["--policy.device"] = device.type
    if "trackio" in lerobot_train.TrainPipelineConfig.__dataclass_fields__:
        more["--trackio.enable"] = "false"  # or it would publish the run to a Hugging Face Space
    if {"--policy.path", "--dataset.root"} <= given.keys() and "--rename_map" not in given:
        slots = _cameras_in_slots(Path(given["--dataset.root"]), given["--policy.path"])
        print(*(f"The camera {camera} takes the slot {slot}." for camera, slot in slots.items()), sep="\n")
        more["--rename_map"] = json.dumps(slots)
    sys.argv[1:] = [*(f"{name}={value}" for name, value in more.items() if name not in given), *arguments]
    logging.getLogger().addFilter(_repeat_metrics)
    lerobot_train.make_policy = _make_policy_without_unfilled_slots
    lerobot_train.main()


if __name__ == "__main__":
    main()
