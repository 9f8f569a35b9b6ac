"""Runs the trainer of the kinder-openpi checkout that is the working directory."""

import os
import runpy
from dataclasses import replace
from unittest import mock

from rollyard.shims.openpi_runs import begin_training, in_work_folder, named_config, with_parameters

_CONFIGS = "kinder_openpi.training.config"


class _StepCount(int):
    """The fork makes its final save when `step == num_train_steps`, which `range(num_train_steps)` never reaches.

    This count is equal to the last step, and is a plain number in every other way.
    """

    __hash__ = int.__hash__

    def __eq__(self, step: object) -> bool:
        return step == self - 1


def main() -> None:
    job, args = begin_training(__doc__, in_stages=False)
    given = job.config
    config = named_config(_CONFIGS, given["config"])
    if not hasattr(config.data, "shuffle_buffer_size"):
        raise SystemExit(f"'{config.name}' is one of OpenPI's own configs, which the fork's trainer cannot run.")
    config = in_work_folder(with_parameters(config, given), args.work)
    buffer = given.get("shuffle_buffer") or config.data.shuffle_buffer_size
    data = replace(config.data, rlds_data_dir=str(args.work / "data"), shuffle_buffer_size=buffer)
    if weights := given.get("base_weights"):
        config = replace(config, weight_loader=replace(config.weight_loader, kind="checkpoint", params_path=weights))
    config = replace(config, data=data, num_train_steps=_StepCount(config.num_train_steps))
    train = runpy.run_path("scripts/train.py")["main"]
    # Its loader takes 40% of the cores for its threads, rounded down, and refuses to start with none.
    cores = os.sched_getaffinity(0)
    with mock.patch("os.sched_getaffinity", return_value=cores if len(cores) >= 3 else {0, 1, 2}):
        train(config)


if __name__ == "__main__":
    main()
