"""`python -m perf.gpu`, as far as it goes without a GPU."""

import os
import re
import subprocess
import sys
import time

import pytest

from perf import gpu
from rollyard.devices import GPUS_VARIABLE
from tests import ROOT

pytestmark = pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="needs a host without a GPU")


def check(*arguments, **variables):
    command = [sys.executable, "-m", "perf.gpu", *arguments]
    return subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, check=False)


def test_it_gives_no_figure_without_a_gpu():
    done = check()
    assert (done.returncode, done.stdout) == (2, "") and "no NVIDIA GPU" in done.stderr


def test_software_rendering_does_not_pass_for_a_gpus(tmp_path, monkeypatch):
    monkeypatch.setenv(GPUS_VARIABLE, "1")
    result = gpu.run(gpu.Check("rendering"), tmp_path, time.monotonic() + 300)
    assert not result.passed and re.match(r"MuJoCo draws with .*, and not on the GPU", result.found)


def test_checks_that_run_out_of_time_are_ended_and_hide_no_other():
    done = check("--cpu", "--minutes", "0")
    assert done.returncode == 1 and "0 of 8 checks passed" in done.stdout
    assert (done.stdout.count("ran out of time"), done.stdout.count("left no checkpoint")) == (3, 5)


@pytest.mark.slow
def test_the_rehearsal_passes_and_says_what_it_is():
    done = check("--cpu", "--minutes", "30")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "8 of 8 checks passed" in done.stdout and "None of these figures is a GPU's" in done.stdout
