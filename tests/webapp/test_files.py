"""Videos and downloads of a real run."""

import csv
import io
import json
import zipfile

import pytest
from django.test import RequestFactory

from jobs.storage import storage
from rollyard.recording import Recording
from tests.support.helpers import run_now
from webapp.ranges import serve_file

pytestmark = pytest.mark.usefixtures("runs_in_process")
CONTENT = bytes(range(100))


@pytest.mark.parametrize(
    ("header", "status", "content_range", "body"),
    [
        ("", 200, None, CONTENT),
        ("bytes=0-1", 206, "bytes 0-1/100", CONTENT[:2]),
        ("bytes=90-", 206, "bytes 90-99/100", CONTENT[90:]),
        ("bytes=-5", 206, "bytes 95-99/100", CONTENT[95:]),
        ("bytes=-500", 206, "bytes 0-99/100", CONTENT),
        ("bytes=98-1000", 206, "bytes 98-99/100", CONTENT[98:]),
        ("bytes=100-", 416, "bytes */100", b""),
        ("bytes=-0", 416, "bytes */100", b""),
        ("bytes=9-3", 200, None, CONTENT),
        ("bytes=0-1,5-6", 200, None, CONTENT),
    ],
)
def test_ranges(tmp_path, header, status, content_range, body):
    (tmp_path / "file").write_bytes(CONTENT)
    response = serve_file(RequestFactory().get("/", headers={"Range": header}), tmp_path / "file", "video/mp4")
    assert (response.status_code, response.get("Content-Range"), response.getvalue()) == (status, content_range, body)


def unzipped(response):
    assert response.streaming
    return zipfile.ZipFile(io.BytesIO(response.getvalue()))


def test_the_api_leads_to_a_video_and_to_whole_recordings(home, member, tmp_path):
    run = run_now("evaluate", policy="expert", benchmark="toy/pair", episodes=2)
    listing = member.get(f"/api/v1/episodes?run={run.pk}").json()
    assert [(item["task"], item["index"], item["outcome"]) for item in listing["items"]] == [
        (task, index, "success") for task in ("point", "point-too") for index in (0, 1)
    ]
    first = listing["items"][0]
    probe = member.get(first["video_url"], headers={"Range": "bytes=4-7"})
    assert (probe.status_code, probe["Content-Type"], probe.getvalue()) == (206, "video/mp4", b"ftyp")
    assert member.get(first["video_url"].replace("front", "..")).status_code == 404

    unzipped(member.get(first["download_url"])).extractall(tmp_path)
    (entry,) = json.loads((tmp_path / "manifest.json").read_text())["episodes"]
    assert entry["folder"] == f"episodes/expert_point_000_success_e{first['id']}"
    recording = Recording(tmp_path / entry["folder"])
    assert (len(recording.actions), recording.info.start_hash) == (first["steps"], first["start_hash"])

    run.episodes.filter(pk=first["id"]).update(notes="=1+1 <script>alert(1)</script>")
    whole = unzipped(member.get(member.get(f"/api/v1/runs/{run.pk}").json()["download_url"]))
    assert whole.testzip() is None
    stored = sum(len(list(storage().files_in(episode.path))) for episode in run.episodes.all())
    assert sum(name.startswith("episodes/") for name in whole.namelist()) == stored == 4 * 5
    assert json.loads(whole.read("run.json"))["result"]["successes"] == 4
    assert next(csv.DictReader(io.StringIO(whole.read("manifest.csv").decode())))["notes"].startswith("'=1+1")
    assert b"<script>" not in whole.read("index.html")

    filtered = unzipped(member.get("/episodes/download?task=point-too"))
    assert {entry["task"] for entry in json.loads(filtered.read("manifest.json"))["episodes"]} == {"point-too"}
