"""Each tests/stored_home* was written by the first version that had it. Never write one again: add a migration."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from policies.checkpoint import load_model
from policies.samples import observations
from rollyard.recording import Recording
from tests.support.helpers import rollyard
from tests.support.stored_homes import STORED, contents, unpack

WALK = """
from django.test import Client
client = Client(headers={"Host": "localhost"})
client.force_login(User.objects.get(username="vi"))
pages = ["/", "/leaderboards/", "/compare/?run=4&run=5", f"/leaderboards/{Benchmark.objects.get(name='belt').pk}/"]
for name, model in (("runs", Run), ("episodes", Episode), ("datasets", Dataset), ("checkpoints", Checkpoint)):
    pages += [f"/{name}/{pk}/{more}" for pk in model.objects.values_list("pk", flat=True) for more in ("", "download")]
print(len(pages), {(response := client.get(page)).status_code for page in pages}, client.get("/launch/").status_code)
"""


@pytest.fixture
def old_home(own_home):
    unpack(STORED, own_home["ROLLYARD_HOME"])
    return own_home


def test_every_record_of_the_stored_home_opens(old_home):
    walked = rollyard("shell", "-v", "0", "-c", WALK, env=old_home)
    assert walked.stdout.strip() == "30 {200} 403", walked.stderr
    assert rollyard("tidy", env=old_home).stdout == ""


def test_the_home_with_artifacts_keys_and_set_aside_files_opens_whole(own_home):
    unpack(stored := STORED.with_name("stored_home_0012"), own_home["ROLLYARD_HOME"])
    env = own_home | {"ROLLYARD_SECRET_KEY": "only for the stored home of the tests, and no secret at all"}
    more = 'print(Checkpoint.objects.get().api_key, client.get("/reports/1/").status_code)'
    walked = rollyard("shell", "-v", "0", "-c", WALK + more, env=env)
    assert walked.stdout.split() == ["32", "{200}", "403", "stored-key", "200"], walked.stderr
    assert rollyard("tidy", env=env).stdout == ""
    assert contents(Path(own_home["ROLLYARD_HOME"], "storage")) == contents(stored / "storage")


def test_the_home_with_a_logged_training_a_served_environment_and_a_limited_token_opens_whole(own_home):
    unpack(stored := STORED.with_name("stored_home_0014"), own_home["ROLLYARD_HOME"])
    more = """
(board,) = client.get("/api/v1/leaderboard?benchmark=line").json()["groups"]
print(board["rows"][0]["value"], *Run.objects.get(pk=1).metrics.order_by("step").values_list("value", flat=True))
print(len(client.get("/api/v1/runs/1/provenance").json()["client"][0]["commit"]))
print(*User.objects.get(username="ada").api_tokens.get().scopes)
"""
    script = WALK.replace('"/compare/?run=4&run=5", ', "").replace("'belt'", "'line'") + more
    walked = rollyard("shell", "-v", "0", "-c", script, env=own_home)
    assert walked.stdout.splitlines() == ["23 {200} 403", "-7.5 1.0 0.5", "40", "read log evaluate"], walked.stderr
    assert rollyard("tidy", env=own_home).stdout == ""
    assert contents(Path(own_home["ROLLYARD_HOME"], "storage")) == contents(stored / "storage")


def test_the_home_with_kept_video_and_jpeg_frames_and_a_corrected_rate_opens_whole(own_home):
    unpack(stored := STORED.with_name("stored_home_recording_2"), own_home["ROLLYARD_HOME"])
    script = """
from django.test import Client
from jobs.storage import storage
from rollyard.recording import Recording
client = Client(headers={"Host": "localhost"})
client.force_login(User.objects.create(username="vi"))
for each in Episode.objects.order_by("pk"):
    pages = (f"/episodes/{each.pk}/", f"/episodes/{each.pk}/videos/{each.cameras[0]}.mp4", f"/runs/{each.run_id}/")
    frames = Recording(storage().local_path(each.path)).frames(each.cameras[0])
    print(*{client.get(page).status_code for page in pages}, [round(pixels[9, 9, 0] / 20) for _, pixels in frames])
"""
    walked = rollyard("shell", "-v", "0", "-c", script, env=own_home)
    towels = [f"200 {[*range(5)]}", f"200 {[*range(5, 11)]}"]  # red counts the source's frames
    assert walked.stdout.splitlines() == [*towels, f"200 {[*range(4)]}", *towels], walked.stderr
    assert rollyard("tidy", env=own_home).stdout == ""
    assert contents(Path(own_home["ROLLYARD_HOME"], "storage")) == contents(stored / "storage")


def test_the_home_with_a_preset_a_pushed_run_and_a_slurm_pool_opens_whole(own_home):
    unpack(stored := STORED.with_name("stored_home_0015"), own_home["ROLLYARD_HOME"])
    more = """
(board,) = client.get("/api/v1/leaderboard?benchmark=near").json()["groups"]
print(sorted((row["policy"], *row["reported_by"]) for row in board["rows"]), Benchmark.objects.get(name="near").prompts)
print("81.5%" in client.get("/runs/1/").text, client.get("/api/v1/runs/2").json()["devices"][0]["renderer"][:8])
print(SlurmPool.objects.get().jobs.get().slurm_id, client.get("/workers/").status_code)
"""
    script = WALK.replace("run=4&run=5", "run=1&run=2").replace("'belt'", "'near'") + more
    walked = rollyard("shell", "-v", "0", "-c", script, env=own_home)
    assert walked.stdout.splitlines() == [
        "14 {200} 403",
        "[('expert',), ('zero (pushed)', 'ada')] {'reach': 'touch the ball'}",
        "True llvmpipe",
        "4711 200",
    ], walked.stderr
    assert rollyard("tidy", env=own_home).stdout == ""
    assert contents(Path(own_home["ROLLYARD_HOME"], "storage")) == contents(stored / "storage")


def test_the_home_with_a_stress_test_a_perturbed_run_and_a_label_opens_whole(own_home):
    unpack(stored := STORED.with_name("stored_home_0016"), own_home["ROLLYARD_HOME"])
    more = """
print([row["runs"] for row in client.get("/api/v1/leaderboard?benchmark=near").json()["groups"][0]["rows"]])
print(*(client.get("/api/v1/episodes/1").json()[name] for name in ("stage", "cause", "label", "labelled_by")))
print(client.get("/api/v1/episodes/2").json()["perturb"], client.get("/runs/3/pairs/?perturb=mass:3").status_code)
print([(each["perturb"], each["expert"]["episodes"]) for each in Run.objects.get(pk=3).result["conditions"]])
"""
    script = WALK.replace("run=4&run=5", "run=1&run=2").replace("'belt'", "'near'") + more
    walked = rollyard("shell", "-v", "0", "-c", script, env=own_home)
    assert walked.stdout.splitlines() == [
        "18 {200} 403",
        "[[1]]",
        "started stalled asleep ada",
        "light:0.5,prompt:swap 200",
        "[('mass:3', 1)]",
    ], walked.stderr
    assert rollyard("tidy", env=own_home).stdout == ""
    assert contents(Path(own_home["ROLLYARD_HOME"], "storage")) == contents(stored / "storage")


@pytest.mark.parametrize(("trained_by", "evaluated_by"), [(2, 4), (3, 5)], ids=["flow", "act"])
def test_a_stored_checkpoint_still_infers_the_same_chunks(trained_by, evaluated_by):
    (checkpoint,), (episode,) = ((STORED / f"storage/runs/{run}").iterdir() for run in (trained_by, evaluated_by))
    recording = Recording(episode)
    chunk = load_model(checkpoint).infer_chunk(
        next(observations(recording, ["front"])), recording.info.key.noise_key(0)
    )
    np.testing.assert_allclose(chunk.actions, recording.stream("chunk")[1][0], atol=1e-4)


def test_a_database_from_a_newer_version_is_refused(old_home):
    with closing(sqlite3.connect(f"{old_home['ROLLYARD_HOME']}/rollyard.sqlite3")) as database, database:
        database.execute(
            "INSERT INTO django_migrations (app, name, applied) VALUES ('jobs', '9999_later', '2099-01-01')"
        )
    refused = rollyard("token", "ada", env=old_home)
    assert refused.returncode == 1 and "from a newer Rollyard: it has the migration 9999_later" in refused.stderr


def test_unfinished_runs_of_the_stored_home_keep_their_requirements_variants_and_coming_checkpoints(own_home):
    requires = '["the simulator toy", "a renderer", "jax", "the back end my own", "the recipe tool"]'
    unpack(
        STORED,
        own_home["ROLLYARD_HOME"],
        f"UPDATE jobs_run SET status = 'queued', requires = '{requires}' WHERE id = 2;",
        """UPDATE jobs_run SET status = 'queued', params = '{"recipe": "tool", "name": "b"}' WHERE id = 3;""",
        "INSERT INTO jobs_output (kind, name, ready, run_id) "
        "VALUES ('checkpoint', 'a', 0, 2), ('checkpoint', 'b', 0, 3);",
    )
    script = """
from jobs.serving.source import resolve
print(*Run.objects.get(pk=2).requires, sep="; ")
print([run.variant for run in Run.objects.filter(kind="train").order_by("pk")])
print([(*map(str, resolve(name).requirements()), resolve(name).capabilities.guidable) for name in "ab"])
"""
    shown = rollyard("shell", "-v", "0", "-c", script, env=own_home)
    assert shown.stdout.splitlines() == [
        "the simulator toy; a renderer; jax; the back end my own; the recipe tool",
        "['', 'recipe']",
        "[('jax', True), ('the recipe tool', False)]",
    ], shown.stderr
