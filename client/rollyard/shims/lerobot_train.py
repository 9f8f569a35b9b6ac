"""Runs LeRobot's own trainer, and repeats its metrics with exact steps: its log rounds 1,200 to 1K."""

import logging
import sys

from lerobot.scripts import lerobot_train
from lerobot.utils.logging_utils import MetricsTracker

_NAMES = {"lr": "learning_rate", "update_s": "update_seconds", "dataloading_s": "loading_seconds"}


def _repeat_metrics(record: logging.LogRecord) -> bool:
    if not isinstance(record.msg, MetricsTracker):
        return True
    values = (f"{_NAMES.get(name, name)}={meter.avg:.6g}" for name, meter in record.msg.metrics.items())
    print(f"Step {record.msg.steps}: {', '.join(values)}", flush=True)
    return False


if __name__ == "__main__":
    logging.getLogger().addFilter(_repeat_metrics)
    if "trackio" in lerobot_train.TrainPipelineConfig.__dataclass_fields__:
        sys.argv.insert(1, "--trackio.enable=false")  # or it would publish the run to a Hugging Face Space
    lerobot_train.main()
