"""Where things lie within the storage."""

import re

RUNS = "runs"
PULLED = "pulled"
INCOMING = "incoming"  # on the web host: the parts of checkpoints and pushed runs that are being uploaded


def run_folder(run_id: int) -> str:
    return f"{RUNS}/{run_id}"


def work_folder(run_id: int) -> str:
    """Where an external trainer works. It outlives an attempt, so that the next can resume."""
    return f"{run_folder(run_id)}/work"


def upload_folder(run_id: int, token: str) -> str:
    return f"{run_folder(run_id)}/upload-{token}"


def pulled_folder(token: str) -> str:
    """A checkpoint that was copied from a dashboard, and so belongs to no run."""
    return f"{PULLED}/{token}"


def chunks_folder(checkpoint_id: int) -> str:
    """The chunks that a base policy inferred on some episodes, kept for the next residual head."""
    return f"plans/{checkpoint_id}"


def features_folder(dataset_id: int) -> str:
    """The vision-language features of a dataset's frames, kept for the next controller."""
    return f"features/{dataset_id}"


def run_number(path: str) -> int | None:
    """The id of the run whose folder holds this path."""
    found = re.match(rf"{RUNS}/([0-9]{{1,15}})(/|$)", path)
    return int(found[1]) if found else None
