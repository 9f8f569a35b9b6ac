"""Correcting a dataset's rate and prompts in a new version."""

import io

import av
import pytest
from django.core.management import call_command
from numpy.testing import assert_allclose, assert_array_equal

from jobs.catalog import distributions, versions
from jobs.catalog.deletion import Deletion
from jobs.errors import BadParameters
from jobs.kinds.amend import spec
from jobs.launch.launching import launch
from jobs.models import Dataset, Episode, Run, Tag
from jobs.queue import lifecycle
from jobs.storage import paths, storage
from tests.support.export_fixtures import dataset, make, recordings_of
from tests.support.helpers import run_now, work

pytestmark = pytest.mark.usefixtures("runs_in_process")

TOLD = [
    {"task": "pik it", "prompt": " pik\nit\0"},
    {"task": "kitchen", "prompt": "open", "prompts": {2: " pik\nit"}},
    {"task": "lab", "prompt": ""},  # as an import names it
    {"task": "wipe", "prompt": "wipe"},
]


def done(run):
    assert (run.status, run.error) == ("succeeded", "")
    return run


def stored(name):
    files = (file for each in recordings_of(name) for file in each.folder.rglob("*") if file.is_file())
    return {file: file.read_bytes() for file in files}


def packets(path):
    with av.open(str(path)) as file:
        return [(float(each.pts * each.time_base), bytes(each)) for each in file.demux(video=0) if each.size]


def test_the_page_corrects_prompts_and_their_tasks_follow(home, member):
    episodes = make([3, 4, 2, 2], {"top": (8, 8)})
    lab, before = dataset("lab", episodes, TOLD), stored("lab")
    first = lab.ordered_episodes()[0]
    first.tags.add(Tag.objects.create(name="good"))
    Episode.objects.filter(pk=first.pk).update(outcome="failure", label="stuck", labelled_by="ada")
    address = f"/datasets/{lab.pk}/correct/"
    assert address in member.get(f"/datasets/{lab.pk}/").text
    rows = member.get(address).context["prompts"]
    assert [(row["old"], row["count"]) for row in rows] == [(" pik\nit", 2), ("open", 1), ("", 1), ("wipe", 1)]
    assert "nothing changes" in member.post(address, {"rate": "20", rows[3]["box"]: "wipe"}).text
    typed = {"name": "fixed", rows[0]["box"]: "pick <b>it", rows[2]["box"]: "stack"}
    assert member.post(address, typed).status_code == 302
    run = done(work(Run.objects.get(kind="amend")))
    assert run.result == {"dataset": "fixed", "episodes": 4, "corrected": 3}
    assert [(each.info.task, each.info.prompt, each.info.prompts) for each in recordings_of("fixed")] == [
        ("pick <b>it", "pick <b>it", {}),
        ("kitchen", "open", {2: "pick <b>it"}),
        ("stack", "stack", {}),
        ("wipe", "wipe", {}),
    ]
    fixed = Dataset.objects.get(name="fixed")
    assert (stored("lab"), list(fixed.parents.all()), fixed.specs) == (before, [lab], lab.specs)
    assert fixed.ordered_episodes()[3] == lab.ordered_episodes()[3]
    copy = fixed.ordered_episodes()[0]
    assert copy != first and (copy.tags.get().name, copy.label, copy.labelled_by) == ("good", "stuck", "ada")
    for page in (f"/datasets/{fixed.pk}/", f"/runs/{run.pk}/"):
        assert "lab with 2 prompts corrected." in member.get(page).text
        assert "<b>it" not in member.get(page).text

    right = dataset("right", episodes[:1], [{"prompt": "pick <b>it"}])
    both = versions.merged(fixed, {"name": "both", "others": ["right"]})
    assert distributions.duplicates(list(both.ordered_episodes())) == list(right.ordered_episodes())
    Deletion([both, lab]).carry_out()
    for made, recording in zip(episodes, recordings_of("fixed"), strict=True):
        assert_array_equal([pixels for _, pixels in recording.frames("top")], made.frames["top"])
    Deletion([fixed]).carry_out()
    assert not list(storage().files_in(paths.run_folder(run.pk)))


def test_a_new_rate_moves_every_packet_and_changes_none(home):
    episodes = make([30, 5], {"top": (16, 16)})
    dataset("lab", episodes, [{"task": "lab", "prompt": ""}] * 2, stride=2)
    before = stored("lab")
    call_command("launch", "amend", "dataset=lab", "rate=12.5", "name=slow", stdout=io.StringIO(), stderr=io.StringIO())
    assert done(work(Run.objects.get(kind="amend"))).warnings == []
    assert (Dataset.objects.get(name="slow").specs["control_dt"], stored("lab")) == (0.08, before)
    for made, old, new in zip(episodes, recordings_of("lab"), recordings_of("slow"), strict=True):
        assert new.info.content_hash == old.info.content_hash
        assert_array_equal([pixels for _, pixels in new.frames("top", start=4)], made.frames["top"][4::2])
        for name in ("frames/top.mp4", "videos/top.mp4"):
            (times, data), (old_times, old_data) = (zip(*packets(each.file(name)), strict=True) for each in (new, old))
            assert data == old_data
            assert_allclose(times, [1.6 * time for time in old_times], atol=1e-3)
    done(run_now("amend", dataset="slow", prompts='{"": "stack"}'))
    assert Dataset.objects.get(name="slow-corrected").task_counts == {"stack": 2}


@pytest.mark.parametrize(("form", "rate"), [("lerobot", 1000), ("rlds", 0.1)])
def test_frames_that_an_import_kept_are_the_same_at_a_new_rate(home, form, rate):
    dataset("lab", make([7, 5], {"top": (16, 16)}, smooth=True))
    path = done(run_now("export", dataset="lab", format=form, frames="lossy")).result["path"]
    done(run_now("import", path=path, name="kept", orientation="mirror"))
    done(run_now("amend", dataset="kept", rate=rate, name="other"))
    for old, new in zip(recordings_of("kept"), recordings_of("other"), strict=True):
        assert (list(new.info.kept_frames), new.specs.control_dt) == (["top"], 1 / rate)
        assert_array_equal(*([pixels for _, pixels in each.frames("top", start=3)] for each in (new, old)))


def test_a_simulators_episodes_keep_their_keys_and_stay_off_its_benchmark(home):
    collect = run_now("collect", benchmark="toy/point", episodes=1, frame_stride=4, name="points")
    [old] = recordings_of("points")
    run = done(run_now("amend", dataset="points", rate=3, prompts={old.info.prompt: "go"}, name="odd"))
    [new], copy = recordings_of("odd"), run.episodes.get()
    assert "will expect 3 Hz" in run.warnings[0]
    assert (new.info.key, copy.task, copy.split) == (old.info.key, old.info.task, "train")
    assert (list(collect.benchmark.runs.all()), list(Run.evaluations())) == ([collect], [])
    with pytest.raises(BadParameters, match="no steps from a simulator"):
        launch("replay", {"episodes": [copy.pk]})
    export = done(run_now("export", dataset="odd", format="hdf5"))  # which replays by step, and checks each state
    assert (export.result["replayed_episodes"], export.warnings) == (1, [])


def test_mistakes_are_refused_and_a_failure_leaves_nothing(home, member, monkeypatch):
    dataset("lab", make([3, 3, 3, 3], {"top": (8, 8)}), TOLD)
    for params, field, words in [
        ({}, "rate", "nothing changes"),
        ({"rate": 0}, "rate", "0.1"),
        ({"rate": 5, "name": "lab"}, "name", "already a dataset"),
        ({"prompts": {"Wipe": "x"}}, "prompts", "no prompt “Wipe”"),
        ({"prompts": {"wipe": " "}}, "prompts", "at least 1 character"),
        ({"prompts": {"wipe": "a\0"}}, "prompts", "NUL"),
        ({"prompts": "wipe=x"}, "prompts", "JSON map"),
    ]:
        request = {"kind": "amend", "params": {"dataset": "lab", **params}}
        assert words in member.post("/api/v1/runs", request, content_type="application/json").json()["errors"][field]
    monkeypatch.setattr(spec, "_CHECKED_AT_LAUNCH", 3)
    assert "no prompt “Wipe”" in run_now("amend", dataset="lab", prompts={"Wipe": "x"}).error

    video = recordings_of("lab")[2].file("frames/top.mp4")
    whole = video.read_bytes()
    video.write_bytes(b"damaged")
    run = run_now("amend", dataset="lab", rate=5, name="slow")
    assert run.error.startswith(f"Cannot change the rate of {video}")
    assert (Dataset.objects.count(), Episode.objects.count()) == (1, 4)
    assert not list(storage().files_in(paths.run_folder(run.pk)))
    video.write_bytes(whole)
    lifecycle.retry(run)
    assert done(work(run)).result["corrected"] == 4
