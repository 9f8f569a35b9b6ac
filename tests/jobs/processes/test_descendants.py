"""However a run is stopped, all that it started ends, and does so before the work is taken up again."""

import os
import signal
import sys
import time
from contextlib import suppress
from itertools import chain

import psutil
import pytest
from django.db import transaction

from jobs.launch.launching import launch
from jobs.processes.process import Process, ProcessFailed, output_of
from jobs.queue import lifecycle
from tests.jobs.recipes.setting_up import HERE, write_recipes
from tests.support.helpers import Site, alive, wait_until, workers

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
TORCHRUN += ["--local-addr=127.0.0.1"]


class Trainer:
    """A recipe whose every start leaves two processes that are outside its session and ignore TERM."""

    def __init__(self, folder, command):
        self._folder, self.seen = folder, {}
        train = {"command": [*command, str(folder)], "output": "out"}
        recipe = {"title": "Spawner", "python": sys.executable, "directory": HERE, "train": train}
        recipe |= {"checkpoints": {"finished": ["done"]}, "serve": {"command": ["unused"]}}
        self.file = write_recipes(folder / "recipes.toml", spawner=recipe)

    def next_processes(self):
        def new():
            found = {int(file.stem) for file in self._folder.glob("*.pid")} - self.seen.keys()
            return len(found) == 2 and found

        started = {pid: psutil.Process(pid) for pid in wait_until(new)}
        self.seen |= started
        assert not (self._folder / "overlap").exists(), "two attempts ran at once"
        return list(started.values())


@pytest.fixture
def trainer(request, tmp_path, monkeypatch):
    made = Trainer(tmp_path, getattr(request, "param", ["spawning_tool.py", "launch"]))
    monkeypatch.setenv("ROLLYARD_RECIPES", str(made.file))
    yield made
    for process in alive(made.seen.values()):
        process.kill()


def descendant(word, of=None):
    """The oldest one whose command line has this word."""
    for each in (of or psutil.Process()).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if word in each.cmdline():
                return each
    raise LookupError(word)


@pytest.mark.parametrize(
    ("trainer", "launcher"),
    [
        pytest.param(["spawning_tool.py", "launch"], "launch", id="own sessions"),
        pytest.param([*TORCHRUN, "spawning_tool.py", "rank"], TORCHRUN[1], id="torchrun", marks=pytest.mark.ci),
    ],
    indirect=["trainer"],
)
def test_a_kill_of_the_trainer_or_of_the_runs_process_and_cancel_leave_nothing(home, trainer, launcher):
    run = launch("train", {"recipe": "spawner", "name": "m"}, inline=True)
    with workers(run):
        processes = trainer.next_processes()
        for victim in (launcher, "jobs.worker.runner"):
            descendant(victim).kill()
            earlier, processes = processes, trainer.next_processes()
            assert not alive(earlier)
        lifecycle.cancel(run)
    assert (run.status, alive(processes)) == ("cancelled", [])


def test_a_retry_that_follows_cancel_at_once_waits_for_the_old_trainer(home, trainer):
    run = launch("train", {"recipe": "spawner", "name": "m"}, inline=True)
    with workers(run):
        earlier = trainer.next_processes()
        (runner := descendant("jobs.worker.runner")).suspend()  # as if it were busy, so that it notices late
        with transaction.atomic():
            lifecycle.cancel(run)
            lifecycle.retry(run)
        with workers(run):
            wait_until(run.items.filter(status="claimed").exists)
            time.sleep(1)
            runner.resume()
            trainer.next_processes()
            assert not alive(earlier)
            lifecycle.cancel(run)


def test_ctrl_c_and_a_kill_of_the_worker_with_its_run_leave_nothing(trainer, own_home):
    env = own_home | {"ROLLYARD_RECIPES": str(trainer.file)}
    with Site(env) as site:
        site.launch("train", recipe="spawner", name="m")
        processes = trainer.next_processes()
    assert not alive(processes)
    with Site(env) as site:
        processes = [*trainer.next_processes(), *site.descendants()]
        worker, runner = (
            descendant(word, psutil.Process(site.process.pid)) for word in ("worker", "jobs.worker.runner")
        )
        runner.suspend()  # so it can do nothing about it
        worker.kill()
        wait_until(lambda: not alive(processes), 20)


@pytest.mark.parametrize("keeper_is_killed", [False, True])
def test_the_whole_tree_ends_even_what_left_the_group_and_ignores_term(keeper_is_killed):
    stubborn = "trap '' TERM; setsid sh -c \"trap '' TERM; sleep 60; :\" & sleep 60; :"
    with Process(["sh", "-c", stubborn], {"PATH": os.defpath}, grace_seconds=0.1) as process:
        tree = wait_until(lambda: len(found := psutil.Process(process.pid).children(recursive=True)) == 4 and found)
        assert len({os.getsid(each.pid) for each in tree}) == 2
        if keeper_is_killed:
            process.kill()
        process.end()
    assert (process.returncode, alive(tree)) == (-signal.SIGKILL, [])


@pytest.mark.parametrize(
    ("command", "status", "said"),
    [
        (["sh", "-c", "echo done; exit 3"], 3, "done"),
        (["sh", "-c", "kill -TERM $$"], -signal.SIGTERM, ""),
        (["/nowhere/python"], 127, "Cannot start /nowhere/python"),
    ],
)
def test_a_tree_ends_as_its_command_did(command, status, said):
    with Process(command, {"PATH": os.defpath}) as process:
        assert ("".join(chain.from_iterable(process.output())).startswith(said), process.wait()) == (True, status)


def test_a_command_gives_its_replies_or_the_cause_of_its_failure():
    def shell(script, seconds=60):
        return output_of(["sh", "-c", script], {"PATH": os.defpath}, seconds)

    assert shell(r"echo noise >&2; printf '10%%\r\033[1m100%%\033[0m\nno newline'") == "100%\nno newline"
    assert len(shell("seq 100000; seq 100000 >&2").split()) == 100_000  # more than a pipe holds
    with pytest.raises(ProcessFailed, match=r"^ValueError: no$"):
        shell(r"printf 'loading\nTraceback\n  File x\nValueError: no\n' >&2; exit 1")
    with pytest.raises(ProcessFailed, match="exited with status 4"):
        shell("exit 4")
    with pytest.raises(ProcessFailed, match=r"no answer in 0\.1 s"):
        shell("sleep 60", 0.1)
