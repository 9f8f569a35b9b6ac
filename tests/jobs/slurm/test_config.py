"""The file of pools."""

import re
import subprocess

import pytest

from jobs.errors import BadParameters
from jobs.slurm import config, files
from tests import ROOT
from tests.support.pools import pool

LEAST = {"gpus": "1", "time": '"04:00:00"', "max_jobs": "2"}


@pytest.fixture
def load(tmp_path):
    def loaded(text="", **values):
        lines = [f"{name} = {value}" for name, value in (LEAST | values).items() if value]
        (tmp_path / "slurm.toml").write_text(text or "\n".join(["[pools.a]", *lines]))
        return config.load(tmp_path / "slurm.toml")

    return loaded


def test_the_manuals_example_asks_for_what_it_says(load):
    example = re.search(r"```toml\n(.*?)```", (ROOT / "docs/slurm.md").read_text(), re.DOTALL)[1]
    pools = load(example)
    assert set(pools["a100"].sbatch_options()) == {
        *("--partition=gpu", "--account=robot-lab", "--gres=gpu:a100:1", "--cpus-per-task=8", "--mem=64G"),
        *("--time=480", "--signal=B:TERM@120"),
    }
    assert (pools["a100"].slots, pools["a100"].setup) == (4, ["module load mesa", "export HF_HUB_OFFLINE=1"])
    assert not any("gres" in option for option in pools["cpu"].sbatch_options())


@pytest.mark.parametrize(("text", "minutes"), [('"2-01:00:00"', 2940), ("00:30:00", 30), ('"100:00:01"', 6001)])
def test_a_time_limit_is_read_as_slurm_reads_it(load, text, minutes):
    assert f"--time={minutes}" in load(time=text)["a"].sbatch_options()


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"time": '"12:00"'}, "pools.a.time: Write hours, minutes and seconds"),
        ({"time": "12"}, "pools.a.time: Write hours"),
        ({"time": '"00:00:00"'}, "needs a time limit"),
        ({"gpus": ""}, "pools.a.gpus: This is required"),
        ({"gpus": "true"}, "not true or false"),
        ({"partiton": '"gpu"'}, "pools.a.partiton: Unknown parameter. Known: partition"),
        ({"account": '"lab\\u200b"'}, r"and not 'lab\u200b'"),
        ({"memory": "64"}, 'as in "64G"'),
        ({"gpus": "0", "gpu_memory": "40"}, "gpus = 0 has no"),
        ({"time": '"00:02:00"', "save_seconds": "61"}, "at most half"),
        ({"options": '["--arr=0-9"]'}, "Leave out --arr"),
        ({"options": '["--gres=gpu:8"]'}, "has a key for it"),
        ({"options": '["-N2"]'}, "long form"),
        ({"text": "[pool.a]\ngpus = 1"}, "such as [pools.a100], and not 'pool'"),
        ({"text": "[pools]\ngpus = 1"}, "such as [pools.a100]"),
        ({"text": '[pools."a/b"]'}, "unlike 'a/b'"),
        ({"text": "[pools.a]\ngpus = one"}, "line 2"),
    ],
)
def test_a_mistake_is_named(load, values, said):
    with pytest.raises(BadParameters, match=re.escape(said)):
        load(**values)


def test_a_job_that_asks_for_no_gpu_is_shown_none(home):
    script = files.write_script("job", pool(setup=['echo "${CUDA_VISIBLE_DEVICES-all of them}"', "exit"]))
    assert subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True).stdout == "\n"
