"""What the dashboard makes of a bundle."""

import hashlib
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import pytest
from django.conf import settings
from django.db import connection
from django.utils import timezone

from jobs.catalog import provenance
from jobs.catalog.deletion import Deletion
from jobs.errors import Refused
from jobs.launch import allowlist, row_actions
from jobs.models import Artifact, Benchmark, Checkpoint, Episode, PushUpload, Report, Run
from jobs.push import committing
from jobs.push.description import NOT_CARRIED, Columns
from jobs.queue import lifecycle
from jobs.storage import storage, tidying
from rollyard import pushing
from rollyard.errors import RollyardError, Unreachable
from tests.jobs.recipes.setting_up import HERE, write_recipes
from tests.support.helpers import constant, external_server, run_now, work
from tests.support.pushing import as_another_run, bundle_of, edited, packed, with_header
from tests.support.stored_homes import contents
from tests.support.uploading import cut_at, signed_in


def pushed(bundle, user="mia", **options):
    return Run.objects.get(pk=pushing.send(signed_in(user), bundle, **options)["run_id"])


def stored_files():
    return {name for name in contents(settings.MEDIA_ROOT) if not name.startswith("owners/")}


def once(bundle, site=None):
    """One attempt, where `send` would try again."""
    sent = {"bytes": bundle.stat().st_size, "sha256": hashlib.sha256(bundle.read_bytes()).hexdigest()}
    return pushing._attempt(site or signed_in("mia"), bundle, {"header": pushing.header_in(bundle), "bundle": sent})


def test_every_column_of_a_run_is_either_carried_or_listed_as_not():
    """A new column that describes a result belongs in `Columns`, or pushed runs would lack it."""
    columns = [field.name for field in (*Run._meta.fields, *Run._meta.many_to_many)]
    assert sorted([*Columns.model_fields, *NOT_CARRIED]) == sorted(columns)


@pytest.mark.postgresql
def test_a_run_arrives_whole_is_marked_everywhere_and_arrives_once(link, member, tmp_path):
    Benchmark.objects.filter(name="toy/pair").update(tasks=["point", "brief", "solved"])  # with two step limits
    params = {"policy": "expert", "benchmark": "toy/pair", "episodes": 2, "tags": "cluster", "notes": "night"}
    own, local = run_now("evaluate", **params), run_now("evaluate", **params)
    provenance.record(own, "rollyard", {"commit": "abc123", "packages": {"numpy": "2"}, "diff": "+ a line\n"})
    own.devices.create(worker="node-7", gpu="0", name="H100", peak_megabytes=9000, readings=2, utilisation_sum=150)
    own.log.create(text="  a line")
    own.episodes.filter(task="brief", index=1).update(notes="look")
    assert own.episodes.filter(task="solved", index=0, outcome="failure").update(label="stuck", labelled_by="mia")
    own.update(waived=["Control rate"], preflight=[{"name": "Control rate", "verdict": "mismatch", "detail": "20 Hz"}])
    own.refresh_from_db()

    def facts(run):
        unlike = {"id", "run_id", "item_id", "path", "created_at"}
        episodes = [
            ({name: row[name] for name in row.keys() - unlike}, contents(storage().local_path(row["path"])))
            for row in run.episodes.order_by("task", "index").values()
        ]
        records = list(run.log.values("created_at", "text")), list(run.provenance.values("role", "summary", "details"))
        devices = list(run.devices.order_by("pk").values("worker", "name", "peak_megabytes", "utilisation_sum"))
        return episodes, records, devices, run.result, run.notes, [getattr(run, name) for name in Columns.model_fields]

    assert pushing.send(signed_in("mia"), packed(own, tmp_path, keep=True))["run_id"] == own.pk  # its own home
    before, bundle = facts(own), packed(own, tmp_path)
    run = pushed(bundle)
    assert facts(run) == before and run.provenance.exists() and [tag.name for tag in run.tags.all()] == ["cluster"]

    files, parts = stored_files(), len(link.parts)
    assert pushed(bundle) == pushed(bundle, "ada") == run and len(link.parts) == parts
    assert tidying.tidy() == tidying.Tidied([], [], [], []) and stored_files() == files

    compared = member.get(f"/api/v1/compare?a={run.pk}&b={local.pk}").json()
    assert (compared["pairs"], compared["only_a"], compared["only_b"], compared["reported_by_a"]) == (6, 0, 0, ["mia"])
    (board,) = member.get("/api/v1/leaderboard?benchmark=toy/pair").json()["groups"]
    found = {row["policy"]: (row["rank"], row["reported_by"]) for row in board["rows"]}
    assert found == {"expert": (1, []), "expert (pushed)": (1, ["mia"])}
    assert member.get(f"/api/v1/runs/{run.pk}").json()["reported_by"] == "mia"
    (report := Report.objects.create(name="paper")).entries.create(run=run, method="theirs")
    pages = [f"/runs/{run.pk}/", "/runs/", "/leaderboards/", f"/leaderboards/{run.benchmark_id}/"]
    pages += [f"/compare/?run={run.pk}&run={local.pk}", f"/reports/{report.pk}/", f"/checkpoints/{run.checkpoint_id}/"]
    pages += [f"/episodes/{run.episodes.first().pk}/"]
    for page in pages:
        assert "eported by mia" in member.get(page).text, page
    assert "?clone=" not in member.get(pages[0]).text
    assert run_now("replay", episodes=[run.episodes.filter(task="point").first().pk]).status == "succeeded"

    Deletion([report, run]).carry_out()
    assert pushing.send(signed_in("mia"), bundle)["outcome"] == "deleted"
    assert pushed(bundle, again=True).episodes.count() == 6


def test_a_presets_result_is_derived_again_from_the_preset_that_it_ran_with(link, member, tmp_path):
    bundle = bundle_of(tmp_path, "zero", episodes=2)
    published = {"checkpoint": "theirs", "source": "Table 1", "overall": 97.0}
    preset = {"name": "paper", "title": "Paper", "benchmark": "toy/point", "layout": "rollyard", "episodes": 2}
    bundle = with_header(bundle, params=pushing.header_in(bundle)["params"] | {"preset": "paper", "layout": "rollyard"})
    with pytest.raises(RollyardError, match="not the one that its parameters name"):
        pushed(bundle)
    run = pushed(edited(bundle, _columns(preset=preset | {"published": published})))
    assert run.variant == "preset" and "preset" in run.result and "Table 1" in member.get(f"/runs/{run.pk}/").text


@pytest.mark.ci
def test_an_external_evaluators_run_arrives_with_its_own_video(link, tmp_path, monkeypatch):
    (tmp_path / "omnigibson/eval").mkdir(parents=True)
    shutil.copy(HERE / "behavior_stand_in.py", tmp_path / "omnigibson/eval/eval.py")
    recipes = write_recipes(tmp_path / "recipes.toml", behavior={"python": sys.executable, "directory": tmp_path})
    monkeypatch.setenv("ROLLYARD_RECIPES", str(recipes))
    own = run_now("evaluate", recipe="behavior", policy="zero", tasks="radio", instances="0,2")
    run = pushed(packed(own, tmp_path))
    assert (run.result, run.fingerprint, run.variant) == (own.result, own.fingerprint, "recipe")
    assert [(each.index, "evaluator" in each.cameras) for each in run.episodes.order_by("pk")] == [(0, True), (2, True)]


def _episode(**fields):
    return lambda files: files["episodes/1/episode.json"].update(fields)


def _key(**fields):
    return lambda files: files["episodes/1/episode.json"]["key"].update(fields)


def _columns(**fields):
    return lambda files: files["description.json"]["columns"].update(fields)


def _copy(source, target):
    return lambda files: files.update({name.replace(source, target): files[name] for name in files if source in name})


FAULTS = {
    "no file of a recording": lambda files: files.update({"episodes/1/../../../x": b""}),
    "lacks 1 of its 3 episodes": lambda files: [files.pop(name) for name in list(files) if "/2/" in name],
    "#0 is in the bundle twice": _copy("/0/", "/3/"),
    "does not fit.*split='train'": _key(split="train"),
    "does not fit.*seed=1": _key(seed=1),
    "reset with another": lambda files: files["episodes/1/episode.json"]["reset_token"].update(seed=7),
    "says 'success', but": _episode(outcome="success"),
    "does not match the states": _episode(steps=5),
    "not finite": _episode(score=float("nan")),
    "lacks videos/front.mp4": lambda files: files.pop("episodes/1/videos/front.mp4"),
    "cannot be read": lambda files: files.update({"episodes/1/steps.parquet": b"PAR1"}),
    "fingerprint: step limit 20, not 500": lambda files: files["description.json"]["columns"]["fingerprint"].update(
        horizon=500
    ),
    "columns.result": _columns(result={"successes": 3}),
    "preflight.0.live": _columns(preflight=[{"name": "a", "verdict": "ok", "detail": "", "live": "/sign-out/"}]),
    "NUL": _columns(warnings=["\0"]),
    "another run than its header": lambda files: files["description.json"].update(origin="0" * 64),
    "max_steps is 9, not null": lambda files: files["description.json"]["benchmark"].update(max_steps=9),
    "provenance.commit": lambda files: files["description.json"].update(
        provenance=[{"role": "client", "entry": {"commit": "?"}}]
    ),
}


def test_a_faulty_bundle_is_refused_with_its_cause_and_leaves_nothing(link, tmp_path):
    bundle, site = bundle_of(tmp_path, "zero"), signed_in("mia")
    for cause, fault in FAULTS.items():
        with pytest.raises(RollyardError, match=cause):
            once(edited(bundle, fault), site)
        assert not (Run.objects.exists() or Checkpoint.objects.exists() or Artifact.kept().exists() or stored_files())
    assert pushed(bundle).result["failures"] == 3


def test_the_benchmark_the_allowlist_the_scopes_and_the_size_are_checked_before_any_upload(link, tmp_path, settings):
    bundle = bundle_of(tmp_path, episodes=1)
    header = pushing.header_in(bundle)
    far = {"params": header["params"] | {"policy": "ws://gpu.invalid:8000"}, "policy": {"name": "far"}}
    config = header["benchmark"]["config"] | {"width": 64}
    for cause, fields in {
        "no benchmark 'mine', and a push creates none": {"benchmark": header["benchmark"] | {"name": "mine"}},
        "config.width is 64, not 32": {"benchmark": header["benchmark"] | {"config": config}},
        "may not use the host gpu.invalid:8000": far,
        "may not use the host lab.invalid:1": {"policy": {"name": "registered", "address": "ws://lab.invalid:1"}},
        "Only an evaluation": {"kind": "collect"},
    }.items():
        with pytest.raises(RollyardError, match=cause):
            pushed(with_header(bundle, **fields))
    with pytest.raises(RollyardError, match="needs the scope evaluate"):
        pushing.send(signed_in("admin", scopes=["read", "log"]), bundle)
    with pytest.raises(RollyardError, match="may not use the host"):
        pushing.send(signed_in("admin", scopes=["evaluate"]), with_header(bundle, **far))
    limit, settings.IMPORT_LIMIT_BYTES = settings.IMPORT_LIMIT_BYTES, 1000
    with pytest.raises(RollyardError, match="ROLLYARD_IMPORT_LIMIT_GB"):
        pushed(bundle)
    assert not link.parts and not PushUpload.objects.exists() and not Benchmark.objects.filter(name="mine").exists()

    settings.IMPORT_LIMIT_BYTES = limit
    allowlist.allow("host", "gpu.invalid")
    site = signed_in("mia", scopes=["evaluate"])
    rows = [pushing.send(site, as_another_run(bundle, **far))["run_id"] for _ in range(2)]
    assert [Run.objects.get(pk=pk).policy for pk in rows] == ["far (pushed)", "far (pushed):v2"]


@pytest.mark.postgresql
def test_an_interrupted_push_goes_on_and_an_abandoned_one_is_reclaimed(link, tmp_path, monkeypatch):
    bundle, site = bundle_of(tmp_path), signed_in("mia")
    post = site.post
    monkeypatch.setattr(site, "post", lambda *request: post(*request) | {"part_bytes": 5000})
    link.before = cut_at("offset", 3)
    with pytest.raises(Unreachable):
        once(bundle, site)

    def crash(*_):
        raise SystemError("the web process died")

    with monkeypatch.context() as patch, pytest.raises(SystemError):
        patch.setattr(committing, "_finish", crash)
        once(bundle, site)
    assert b"".join(link.parts) == bundle.read_bytes()  # no byte was sent twice
    assert not (Run.objects.exists() or Episode.objects.exists() or Checkpoint.objects.exists())
    assert any(name.startswith("runs/") for name in stored_files()) and not tidying.tidy().set_aside
    run = pushed(bundle)
    files = stored_files()
    assert run.episodes.count() == 3 and {name.split("/")[1] for name in files} == {str(run.pk)}

    with monkeypatch.context() as patch, pytest.raises(SystemError):
        patch.setattr(committing, "_finish", crash)
        once(as_another_run(bundle))
    PushUpload.objects.update(touched_at=timezone.now() - timedelta(days=8))
    assert not tidying.tidy().set_aside and stored_files() == files and not PushUpload.objects.exists()


@pytest.mark.postgresql
def test_pushes_at_once_make_one_run_each_and_one_row(link, tmp_path):
    first = with_header(bundle_of(tmp_path), policy={"name": "new", "weights_hash": "a" * 64})
    second, mia, ada = as_another_run(first), signed_in("mia"), signed_in("ada")

    def push(site, bundle):
        with closing(connection):
            return pushing.send(site, bundle)["run_id"]

    with ThreadPoolExecutor(4) as pool:
        ids = list(pool.map(push, [mia, mia, ada, ada], [first, first, first, second]))
    assert ids[0] == ids[1] == ids[2] != ids[3] and Episode.objects.count() == 6
    assert Checkpoint.objects.get().used_by.count() == 2 and not tidying.tidy().set_aside
    assert len(stored_files()) == sum(len(contents(storage().local_path(e.path))) for e in Episode.objects.all())


def test_errors_that_were_retried_after_a_push_are_replaced_and_nothing_else(link, member, tmp_path):
    broken = [True]

    def answer(request):
        return "out of memory" if broken and "point-too" in request["prompt"] else constant([1, 1])(request)

    with external_server(answer) as (url, _):
        own = run_now("evaluate", policy=url, benchmark="toy/pair", episodes=2)
        early = packed(own, tmp_path, keep=True)
        broken.clear()
        lifecycle.retry(own)
        late = packed(work(own), tmp_path)
    run = pushed(early)
    assert run.result["errors"] == 2 and "://" not in run.policy
    assert "Retry errors" not in member.get(f"/runs/{run.pk}/").text
    with pytest.raises(Refused, match="Retry it there"):
        lifecycle.retry(run)
    kept = set(run.episodes.exclude(outcome="error").values_list("pk", "path"))
    run.episodes.filter(outcome="error", index=1).update(notes="seen")
    assert member.get("/api/v1/leaderboard?benchmark=toy/pair").json()["groups"][0]["rows"][0]["errors"] == 2

    with pytest.raises(RollyardError, match="Only they can replace"):
        pushed(late, "ada")
    with pytest.raises(RollyardError, match="more than its errors has changed"):
        pushed(edited(late, _episode(score=0.5)))
    (report := Report.objects.create(name="paper")).entries.create(run=run, method="theirs")
    with pytest.raises(RollyardError, match="a report pins"):
        pushed(late)
    report.delete()

    assert [pushing.send(signed_in("mia"), each)["outcome"] for each in (late, early)] == ["updated", "present"]
    assert member.get("/api/v1/leaderboard?benchmark=toy/pair").json()["groups"][0]["rows"][0]["errors"] == 0
    assert kept < set(run.episodes.values_list("pk", "path")) and run.episodes.get(notes="seen").index == 1
    assert {name.rsplit("/", 1)[0] for name in stored_files() if name.endswith(".json")} == {
        each.path for each in run.episodes.all()
    }


def test_a_row_without_weights_offers_no_button_that_would_fail(link, member, tmp_path):
    run, local = (
        pushed(bundle_of(tmp_path, episodes=2)),
        run_now("evaluate", policy="zero", benchmark="toy/point", episodes=4),
    )
    page = member.get(f"/leaderboards/{local.benchmark_id}/?set=0:0-3").text
    assert "complete it where it ran" in page and 'name="complete"' not in page
    groups, (refusal,) = row_actions.complete_others(local, None, None)
    assert not groups and "where they ran" in str(refusal)
    assert "Only the results of" in member.post(f"/api/v1/runs/{run.pk}/clone").json()["detail"]
    assert "Replicate on" not in member.get(f"/compare/?run={run.pk}&run={local.pk}").text
