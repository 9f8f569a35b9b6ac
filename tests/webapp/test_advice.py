"""What pages and commands say when something is amiss."""

import pytest
from django.core.management import CommandError, call_command

from episodes.registry import UnknownName
from jobs.results import comparison
from tests.support import synthetic
from tests.support.stand_in_gpus import H100, read

POOL = '[pools.cpu]\ngpus = 0\ntime = "01:00:00"\nmax_jobs = 1\n'


@pytest.mark.parametrize(("text", "on_slurm"), [(None, False), ("[pools]", False), (POOL, True), ("[pols]", True)])
def test_a_home_with_pools_is_told_to_start_slurm(records, gpus, member, settings, tmp_path, capsys, text, on_slurm):
    settings.ROLLYARD_HOME = tmp_path
    if text:
        (tmp_path / "slurm.toml").write_text(text)
    call_command("launch", "evaluate", "policy=zero", "benchmark=toy/point")
    for said in (capsys.readouterr().err, member.get("/").text, member.get("/workers/").text):
        assert ("rollyard slurm" in said) == on_slurm != ("rollyard up" in said or "rollyard worker" in said)


def test_the_doctor_reads_the_pools(settings, tmp_path, monkeypatch, capsys):
    settings.ROLLYARD_HOME = tmp_path
    monkeypatch.setattr("webapp.management.commands.doctor.CHECKS", {})
    (tmp_path / "slurm.toml").write_text(POOL)
    call_command("doctor")
    assert "pools: cpu" in capsys.readouterr().out
    (tmp_path / "slurm.toml").write_text(POOL + "partiton = 'a'")
    with pytest.raises(CommandError, match="failed: Slurm"):
        call_command("doctor")
    assert "pools.cpu.partiton" in capsys.readouterr().out


def test_a_gpu_that_another_program_holds_is_not_called_idle(records, gpus, member):
    gpus.install(H100, H100)
    gpus.use(300, 30_000)
    read(gpus.worker())
    page = member.get("/workers/").text
    assert page.count("Another program holds") == 1 and "Another program holds 29.3 GB" in page


def test_a_command_in_an_error_is_shown_as_code_and_stays_text(records, member):
    run = synthetic.evaluation("zero", "E", status="failed", error="Run `<b>doctor` or <i>ask`.")
    assert "Run <code>&lt;b&gt;doctor</code> or &lt;i&gt;ask`." in member.get(f"/runs/{run.pk}/").text


def test_a_baseline_makes_no_difference_in_a_checkpoints_settings(records):
    policies = synthetic.checkpoint("a"), synthetic.checkpoint("b", seed=1), "zero"
    rows = comparison.rows_of([synthetic.evaluation(each, "SF") for each in policies])
    assert comparison.differing_settings(rows) == [("seed", [0, 1, None])]
    assert comparison.differing_settings(rows[1:]) == []


def test_an_unknown_name_is_matched_by_its_last_part():
    known = [*(f"arena/task{number}" for number in range(9)), "metaworld/reach"]
    assert str(UnknownName("benchmark", "my-reach", known)).endswith("Did you mean metaworld/reach?")
