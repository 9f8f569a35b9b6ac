"""What the tests of logged trainings share."""

import subprocess
import sys
import textwrap

from rollyard.dashboard import dashboard
from tests.support.uploading import weights_in


def start(folder, source, *arguments, **options):
    """Runs a training script, which has `os`, `signal`, `sys`, `time` and `rollyard`."""
    (script := folder / "train.py").write_text(f"import os, signal, sys, time, rollyard\n{textwrap.dedent(source)}")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, script, *arguments], cwd=folder, **pipes, **options)


def points(run_id, name="loss"):
    return {point["step"]: point["value"] for point in dashboard().items(f"runs/{run_id}/metrics", name=name)}


def runs_named(name):
    return [run for run in dashboard().items("runs", kind="logged") if run["params"]["name"].split("#")[0] == name]


def checkpoints_of(name):
    """Maps each checkpoint's name to the contents of its files."""
    found = {}
    for checkpoint in dashboard().items("checkpoints"):
        if checkpoint["name"].startswith(f"{name}@"):
            reply = dashboard().request("GET", f"/checkpoints/{checkpoint['id']}/download")
            found[checkpoint["name"]] = sorted(weights_in(reply.content).values())
    return found
