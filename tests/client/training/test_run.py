"""A training's run against a real site."""

import shutil
import signal
import socket
import threading

import pytest

import rollyard
from rollyard.__main__ import main
from rollyard.dashboard import Dashboard
from rollyard.errors import Unreachable
from rollyard.training import spool as spooling
from rollyard.training import uploads
from tests.support.helpers import wait_until
from tests.support.python_policies import Still
from tests.support.training_scripts import checkpoints_of, points, runs_named, start


def test_a_training_gets_curves_evaluations_and_checkpoints(site, tmp_path, spool, capsys):
    with rollyard.init("whole", {"hidden": 32}) as run:
        for step in range(3):
            run.log({"loss": 1 / (step + 1), "junk": "text", "norm": float("nan")}, step=step)
        assert run.evaluate(Still, "toy/point", step=2, episodes=1, max_steps=2).policy == "whole@2"
        assert run.evaluate(Still, "toy/piont", step=2) is None
        (weights := tmp_path / "last.pt").write_bytes(b"at the call")
        run.log_checkpoint(weights, step=3, recipe="no-such-recipe")
        weights.write_bytes(b"overwritten")
        run.log_checkpoint(weights, step=4, episodes=2)
        run.log_checkpoint(tmp_path / "missing.pt", step=5)
        (linking := tmp_path / "linking").mkdir()
        (private := tmp_path / "private").mkdir()
        (private / "notes").write_text("not for the lab")
        (linking / "data").symlink_to(private)
        run.log_checkpoint(linking, step=6)
    stored, said = site.api(f"runs/{run.id}"), capsys.readouterr().err
    assert (stored["status"], points(run.id)) == ("succeeded", {0: 1, 1: 0.5, 2: 1 / 3})
    kept = checkpoints_of("whole")
    assert (kept["whole@3"], kept["whole@4"]) == ([b"at the call"], [b"overwritten"]) and not any(spool.iterdir())
    assert "whole@6" not in kept and "data is a link to a folder" in said
    assert said.count("'junk'") == said.count("'norm' is nan") == 1 and run.url in said
    assert all(word in str(stored["warnings"]) for word in ("junk", "piont", "no-such-recipe", "episodes", "missing"))
    page = site.fetch(f"/runs/{run.id}/").decode()
    assert "first at step 0" in page and b"Validation success on toy/point" in site.fetch(f"/curves/data?run={run.id}")


def test_what_is_logged_while_the_dashboard_is_away_is_sent_later_and_once(link, tmp_path, spool):
    link.refusing = True
    with rollyard.init("away") as run:
        for _ in range(3):
            run.log({"loss": 1})
        (folder := tmp_path / "ckpt/inner").mkdir(parents=True)
        (folder / "weights").write_bytes(b"1")
        run.log_checkpoint(folder.parent, step=2)
    shutil.copytree(spool, tmp_path / "copy")
    assert run.id is None and main(["sync"]) == 1
    link.refusing = False
    assert main(["sync"]) == 0 and not any(spool.iterdir())
    shutil.copytree(tmp_path / "copy", spool, dirs_exist_ok=True)  # as if every reply had been lost
    rollyard.init("next").finish()
    (stored,) = runs_named("away")
    assert (stored["status"], points(stored["id"])) == ("succeeded", {0: 1, 1: 1, 2: 1})
    assert checkpoints_of("away") == {"away@2": [b"1"]} and not any(spool.iterdir())


def test_a_secure_connection_that_is_dropped_means_that_the_dashboard_is_away():
    def drop():
        with listener.accept()[0] as connection:
            connection.recv(65536)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=drop, daemon=True).start()
        with pytest.raises(Unreachable, match="EOF"):  # any other error would drop the checkpoint that is on its way
            Dashboard(f"https://127.0.0.1:{listener.getsockname()[1]}", "token").get("runs")


@pytest.mark.parametrize("disk", ["unusable", "full"])
def test_a_disk_that_takes_nothing_loses_nothing(link, disk, spool, monkeypatch, capsys):
    def cut_off(file, line):
        with file.open("ab") as opened:
            opened.write(line[:9])
        raise OSError(28, "No space left on device")

    if disk == "unusable":
        spool.parent.write_text("a file, in place of a folder")
    run, link.refusing, said = rollyard.init(f"disk-{disk}"), True, []
    monkeypatch.setattr(spooling, "_append_to", cut_off)
    run.log({"loss": 1}, step=1)
    wait_until(lambda: said.append(capsys.readouterr().err) or "Cannot write to the spool" in "".join(said))
    link.refusing = False
    run.log({"loss": 2}, step=2)
    run.finish()
    assert points(run.id) == {1: 1, 2: 2}


def test_cancel_stops_the_logging_with_one_message(site, spool, capsys):
    run = rollyard.init("cancelled")
    assert main(["sync"]) == 0 and site.api(f"runs/{run.id}")["status"] == "running"  # its spool is not abandoned
    site.api(f"runs/{run.id}/cancel", {})
    run.log({"loss": 1})
    assert run.evaluate(Still, "toy/point", step=1) is None
    run.log({"loss": 1})
    run.finish()
    assert capsys.readouterr().err.count("was cancelled") == 1 and not any(spool.iterdir())
    assert (site.api(f"runs/{run.id}")["status"], points(run.id)) == ("cancelled", {})


@pytest.mark.parametrize("fate", ["refused", "cancelled"])
def test_a_checkpoint_that_cannot_be_uploaded_is_kept(link, site, fate, tmp_path, spool, monkeypatch, capsys):
    def refuse(*_, **__):
        raise rollyard.RollyardError("Too large.", 413)

    monkeypatch.setattr(uploads, "upload_checkpoint", refuse)
    run = rollyard.init(f"kept-{fate}")
    if fate == "cancelled":
        link.refusing = True
        site.api(f"runs/{run.id}/cancel", {})
    (weights := tmp_path / "last.pt").write_bytes(b"the only copy")
    run.log_checkpoint(weights, step=3)
    weights.unlink()
    link.refusing = False
    run.finish()
    assert main(["sync"]) == 0
    (kept,) = spool.parent.rglob("last.pt")
    assert kept.read_bytes() == b"the only copy" and str(kept) in capsys.readouterr().err and not any(spool.iterdir())


def test_a_wrong_argument_is_refused_before_the_training_starts(site, spool):
    with pytest.raises(rollyard.RollyardError, match="dataset"):
        rollyard.init("refused", dataset="no-such-data")
    assert runs_named("refused") == [] and not any(spool.iterdir())


ENDINGS = {
    "plain": ("pass", 0, ""),
    "raises": ("1 / 0", 1, 'ZeroDivisionError: division by zero\n\nTraceback (most recent call last):\n  File "'),
    "exits": ("sys.exit(3)", 3, "The script exited with the status 3."),
    "preempted": ("signal.raise_signal(15)", -signal.SIGTERM, "Its process got SIGTERM"),
    "saves": ("signal.signal(15, lambda *_: sys.exit(0)); signal.raise_signal(15)", 0, "Its process got SIGTERM"),
    "forks": ("(child := os.fork()) or (run.log({'loss': 9}), run.finish(), sys.exit(1)); os.waitpid(child, 0)", 0, ""),
}


def test_the_run_ends_as_its_script_does(site, tmp_path):
    source = "run = rollyard.init(f'end-{sys.argv[1]}'); run.log({'loss': 1}); exec(sys.argv[2])"
    for name, (ending, status, error) in ENDINGS.items():
        script = start(tmp_path, source, name, ending)
        said = script.communicate()[1]
        (run,) = runs_named(f"end-{name}")
        assert (script.returncode, run["status"]) == (status, "failed" if error else "succeeded"), said
        assert (run["error"] or "").startswith(error) and points(run["id"]) == {0: 1}


def test_a_job_that_was_killed_while_the_dashboard_was_away_is_resumed_whole(link, tmp_path, spool, monkeypatch):
    link.refusing = True
    monkeypatch.setenv("SLURM_JOB_ID", "4711")
    source = "run = rollyard.init('requeued'); [run.log({'loss': 1}, step) for step in range(9)]; time.sleep(99)"
    with start(tmp_path, source) as script:
        wait_until(lambda: any(b'"step":8' in file.read_bytes() for file in spool.glob("*/*.jsonl")))
        script.kill()
    (spool / "0-damaged").mkdir()
    (spool / "0-damaged/opening.json").touch()
    link.refusing = False
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    with rollyard.init("requeued") as run:
        run.log({"loss": 2}, step=3)
    assert [each["status"] for each in runs_named("requeued")] == ["succeeded"]
    assert points(run.id) == {0: 1, 1: 1, 2: 1, 3: 2}
