"""A database that is lost, exchanged or restored from an older backup costs no stored file."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support.helpers import rollyard
from tests.support.import_fixtures import hdf5
from tests.support.stored_homes import STORED, contents, rows, sql, unpack


@pytest.fixture
def folder(own_home):
    return Path(own_home["ROLLYARD_HOME"])


def an_import(own_home, tmp_path, name):
    hdf5(source := tmp_path / "demos.hdf5", demos=[0], steps=2)
    return rollyard("launch", "import", f"path={source}", f"name={name}", "--inline", env=own_home)


def put_database(folder, saved):
    for file in folder.glob("rollyard.sqlite3*"):
        file.unlink()
    if saved:
        shutil.copy(saved, folder / "rollyard.sqlite3")


def backup(folder, target):
    sql(folder, f"VACUUM INTO '{target}'")
    return target


def test_a_new_homes_storage_is_refused_to_another_database_until_it_is_adopted(own_home, folder, tmp_path):
    assert an_import(own_home, tmp_path, "first").returncode == 0
    stored, right = contents(folder / "storage/runs"), backup(folder, tmp_path / "right")
    put_database(folder, None)
    for refused in (rollyard("tidy", env=own_home), an_import(own_home, tmp_path, "second")):
        assert refused.returncode == 1 and "belongs to another database" in refused.stderr
    assert contents(folder / "storage/runs") == stored

    assert rollyard("tidy", "--adopt", env=own_home).stdout.startswith("Set aside runs/1/")
    assert an_import(own_home, tmp_path, "second").returncode == 0
    assert rows(folder, "SELECT id FROM jobs_run") == [(2,)]
    assert contents(folder / "storage/set-aside/runs") == stored

    put_database(folder, right)
    assert "set this one's files aside" in rollyard("tidy", env=own_home).stderr
    assert "Brought back runs/1/" in rollyard("tidy", "--adopt", env=own_home).stdout
    assert contents(folder / "storage/runs") == stored


def test_an_unmarked_storage_opens_only_with_its_own_database(own_home, folder, tmp_path):
    unpack(STORED, folder)
    right = backup(folder, tmp_path / "right")
    # Another lab's records: the same run numbers, and other attempts.
    sql(folder, "UPDATE jobs_episode SET path = path || 'x'; UPDATE jobs_checkpoint SET path = path || 'x'")
    refused = rollyard("tidy", env=own_home)
    assert refused.returncode == 1 and "belongs to another database" in refused.stderr
    assert contents(folder / "storage") == contents(STORED / "storage")

    put_database(folder, right)
    unmounted = rollyard("token", "ada", env=own_home | {"ROLLYARD_STORAGE": str(tmp_path / "unmounted")})
    assert unmounted.returncode == 1 and "holds none of this database's files" in unmounted.stderr
    assert rollyard("token", "ada", env=own_home).returncode == 0


def test_an_older_backup_sets_newer_files_aside_and_the_newer_one_gets_them_back(own_home, folder, tmp_path):
    unpack(STORED, folder)
    older = backup(folder, tmp_path / "older")
    assert an_import(own_home, tmp_path, "newer").returncode == 0
    everything, newer = contents(folder / "storage/runs"), backup(folder, tmp_path / "newer")
    of_run_6 = contents(folder / "storage/runs/6")

    put_database(folder, older)
    assert an_import(own_home, tmp_path, "meanwhile").returncode == 0
    assert rows(folder, "SELECT max(id) FROM jobs_run") == [(7,)]
    rollyard("tidy", env=own_home)
    assert contents(folder / "storage/set-aside/runs/6") == of_run_6 != {}

    put_database(folder, newer)
    assert rollyard("token", "ada", env=own_home).returncode == 0
    assert contents(folder / "storage/runs").items() > everything.items()


def test_a_released_home_gets_a_row_for_each_folder_whatever_refers_to_it(own_home, folder, tmp_path):
    resume, own = "runs/2/4-960d95d65979-step-2", "runs/4/6-0123456789ab-map"
    result = json.dumps({"figures": [{"where": f"{own}/figure.svg"}]})
    unpack(
        STORED,
        folder,
        f"""UPDATE jobs_workitem SET payload = '{{"rank": 0, "resume_point": [2, "{resume}"]}}' WHERE id = 4""",
        f"UPDATE jobs_run SET result = '{result}' WHERE id = 4",
        # Run 2 waited for a dataset whose name run 5 has since taken.
        "UPDATE jobs_run SET status = 'cancelled' WHERE id = 2; UPDATE jobs_output SET run_id = 5 WHERE id = 1",
        "UPDATE jobs_checkpoint SET info = json_set(info, '$.recipe', 'tool') WHERE name = 'act'",
    )
    for path in (resume, own):
        (folder / "storage" / path).mkdir()
        (folder / "storage" / path / "figure.svg").write_text("12345")
    (weights,) = folder.glob("storage/runs/3/*/weights.safetensors")
    os.link(weights, source := tmp_path / "trainer's own")
    stored = contents(folder / "storage/runs")

    assert rollyard("tidy", env=own_home).stdout == ""
    source.write_text("overwritten in place")
    assert contents(folder / "storage/runs") == stored
    on_disk = {f"runs/{each.parent.name}/{each.name}": each for each in folder.glob("storage/runs/*/*")}
    sizes = {path: sum(map(len, contents(each).values())) for path, each in on_disk.items()}
    sizes["runs/2/4-960d95d65979-step-3"] = 369847  # as its record says: the fixture lacks its optimiser
    assert dict(rows(folder, "SELECT path, bytes FROM jobs_artifact")) == sizes
    assert rows(folder, "SELECT run_id FROM jobs_run_needs ORDER BY run_id") == [(3,), (4,), (5,)]
