"""The code behind a run: what the server and the workers record, and where it is shown."""

import csv
import io
import json
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata

import pytest

from jobs.catalog.own_code import own_code
from jobs.catalog.provenance import record
from jobs.launch.launching import launch
from jobs.models import Benchmark, Run, Tunnel
from jobs.results import reports
from jobs.worker.provenance import record_code
from tests import ROOT
from tests.jobs.recipes.setting_up import EYES, HERE, TOOL, write_recipes
from tests.support.helpers import run_now
from tests.support.repositories import commit, write
from tests.support.synthetic import checkpoint, evaluation, recipe_info, training

CLEAN = {"commit": "a" * 40, "dirty": False, "command": "python train.py", "packages": {"torch": "2.6.0"}}
DIRTY = CLEAN | {"commit": "b" * 40, "dirty": True}
EVALUATION = {"policy": "zero", "benchmark": "toy/point", "episodes": 1}


def recorded(member, run):
    return member.get(f"/api/v1/runs/{run.pk}/provenance").json()


def launched(member, entry):
    return member.post(
        "/api/v1/runs", {"kind": "evaluate", "params": EVALUATION, "provenance": entry}, "application/json"
    )


def downloaded(member, address):
    archive = zipfile.ZipFile(io.BytesIO(b"".join(member.get(address).streaming_content)))
    return json.loads(archive.read("provenance.json"))


def test_each_distinct_entry_is_kept_once_and_shown(records, member):
    assert launched(member, CLEAN | {"from a newer client": 1}).status_code == 201
    page = f"/runs/{(run := Run.objects.get()).pk}/"
    assert ">dirty<" not in member.get(page).text
    for entry in (DIRTY, CLEAN, DIRTY, {}):
        record(run, "client", entry)
    found = recorded(member, run)
    assert [{key: each[key] for key in CLEAN} for each in found["client"]] == [CLEAN, DIRTY]
    assert downloaded(member, f"{page}download")[str(run.pk)]["client"][1]["packages"] == {"torch": "2.6.0"}
    assert all(text in member.get(page).text for text in (">dirty<", "aaaaaaaaaa", "python train.py", "2.6.0"))
    assert "None was recorded" in member.get(f"/runs/{evaluation('zero', 'S').pk}/").text


@pytest.mark.parametrize(
    "entry",
    [{"commit": "<b>"}, {"dirty": "no"}, {"command": "x" * 20_001}, {"packages": ["a"]}, {"note": "\ud800"}],
)
def test_a_malformed_entry_is_named_and_nothing_is_queued(records, member, entry):
    reply = launched(member, entry)
    assert (reply.status_code, list(reply.json()["errors"])) == (422, [f"provenance.{min(entry)}"])
    assert not Run.objects.exists()


def test_a_report_and_a_checkpoint_lead_to_the_training_and_keep_text_as_text(records, member):
    hostile = "javascript:<script>|\n\\input{x}\0"
    texts = dict.fromkeys(("remote", "branch", "command", "diff", "name"), hostile)
    record(trained := training(), "client", DIRTY | texts | {"packages": {"items": hostile}, "changes": [hostile]})
    new, old = evaluation(weights := checkpoint("gru", training=trained), "SF"), evaluation("zero", "FF")
    record(new, "rollyard", CLEAN | {"remote": "git@github.com:lab/rollyard.git"})
    address = f"/reports/{reports.save('Paper', [('GRU', [new]), ('Zero', [old])]).pk}/"
    for page in (address, f"/checkpoints/{weights.pk}/", f"/runs/{trained.pk}/"):
        text = member.get(page).text
        assert "bbbbbbbbbb" in text and ">dirty<" in text
        assert "javascript:<" not in text and 'href="javascript' not in text and "\0" not in text
    assert f'href="https://github.com/lab/rollyard/commit/{"a" * 40}"' in member.get(address).text

    exported = {ending: member.get(f"{address}export.{ending}").text for ending in ("csv", "md", "tex", "json")}
    gru, zero = (line["code"] for line in csv.DictReader(io.StringIO(exported["csv"])))
    assert "bbbbbbbbbb (dirty); Evaluation by Rollyard: aaaaaaaaaa" in gru and zero == "Evaluation: not recorded"
    (line,) = [line for line in exported["md"].splitlines() if line.startswith("| Training")]
    assert "| bbbbbbbbbb (dirty) |" in line and line.endswith(f"| {trained.pk} |")
    comments = exported["tex"].partition("\\end{table}\n")[2]
    assert "bbbbbbbbbb (dirty)" in comments and all(line.startswith("%") for line in comments.splitlines())
    everything = json.loads(exported["json"])
    assert everything[str(new.pk)]["rollyard"][0]["packages"] == CLEAN["packages"]
    assert downloaded(member, f"/episodes/download?run={new.pk}").keys() == {str(trained.pk), str(new.pk)}


def test_a_worker_records_rollyard_itself(home, member):
    (own,) = recorded(member, run_now("evaluate", **EVALUATION))["rollyard"]
    head = subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True, text=True, check=False).stdout
    assert own["commit"] == (head.strip() or None) and own["packages"]["django"] == metadata.version("django")


def test_an_installed_rollyard_names_its_git_url_and_never_the_repository_around_it(tmp_path, settings):
    commit(tmp_path, {"site-packages/rollyard-0.1.0.dist-info/METADATA": "Name: rollyard\nVersion: 0.1.0\n"})
    settings.BASE_DIR = tmp_path / "site-packages"
    assert "commit" not in own_code()
    origin = {"url": "https://token@host/rollyard.git", "vcs_info": {"vcs": "git", "commit_id": "c" * 40}}
    write(settings.BASE_DIR, {"rollyard-0.1.0.dist-info/direct_url.json": json.dumps(origin)})
    assert [own_code()[key] for key in ("commit", "dirty", "remote")] == [
        "c" * 40,
        False,
        "https://***@host/rollyard.git",
    ]


def test_a_worker_records_a_recipe_and_a_served_environment(records, member, tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    write(next(tmp_path.glob("env/lib/*/site-packages")), {"own-3.dist-info/METADATA": "Name: own\nVersion: 3\n"})
    first = commit(lab := tmp_path / "lab", {"README": ""})
    tool = TOOL | {"python": tmp_path / "env/bin/python", "directory": lab}
    monkeypatch.setenv("ROLLYARD_RECIPES", str(write_recipes(tmp_path / "recipes.toml", {"eyes": EYES}, tool=tool)))
    launch("collect", {"benchmark": "toy/point", "name": "points"}, inline=True)
    trained = launch("train", {"recipe": "tool", "dataset": "points", "steps": 9, "tags": "a b"}, inline=True)
    for _ in range(2):
        record_code(trained.pk)
    shutil.copy(HERE / "external_tool.py", lab)
    record_code(trained.pk)
    clean, dirty = recorded(member, trained)["recipe"]
    assert (clean["commit"], clean["dirty"], clean["packages"], dirty["dirty"]) == (first, False, {"own": "3"}, True)
    assert clean["command"].endswith("external_tool.py train --out={work}/out --steps=9 --tag a --tag b")
    assert not trained.tags.exists()  # they are the recipe's own parameter

    weights = checkpoint("served")
    weights.info_json = recipe_info("tool") | {"config": {"gain": 0.5}}
    weights.save()
    evaluated = launch("evaluate", EVALUATION | {"policy": "served"}, inline=True)
    Benchmark.objects.filter(name="toy/point").update(tunnel=Tunnel.objects.create(provenance=DIRTY))
    record_code(evaluated.pk)
    found = recorded(member, evaluated)
    assert found["recipe"][0]["command"].endswith("serve --out={checkpoint} --port={port} --gain=0.5")
    assert found["environment"][0]["commit"] == DIRTY["commit"]
