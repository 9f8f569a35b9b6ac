"""Import runs, and the pages that lead to them."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import h5py
import pytest
from numpy.testing import assert_array_equal

from episodes.formats.detect import open_source
from episodes.formats.lerobot.write import write_lerobot
from episodes.formats.sources import Warnings
from jobs.models import Dataset, Episode, Run
from jobs.queue import lifecycle
from jobs.storage import storage
from rollyard.recording import Recording
from tests.support.export_fixtures import dataset, make, write
from tests.support.export_oracles import read_rlds
from tests.support.helpers import closed_port, run_now, work
from tests.support.import_fixtures import KINDER, hdf5, stored_frames, zipped

pytestmark = pytest.mark.usefixtures("home")


def recordings_of(name):
    return [Recording(storage().local_path(each.path)) for each in Dataset.objects.get(name=name).ordered_episodes()]


def stored_files():
    return [path for path in storage().local_path("").rglob("*") if path.is_file()]


@pytest.mark.usefixtures("runs_in_process")
def test_an_upload_is_previewed_corrected_and_imported(member, tmp_path):
    demo = hdf5(tmp_path / "in/é.hdf5", cameras=["a_image", "b_image"])[0]
    with zipped(tmp_path / "in", tmp_path / "Démos.zip", inside="extra/folder/").open("rb") as file:
        page = member.post("/launch/import/", {"file": file}, follow=True)
    guesses = {name: field.value for name, field in page.context["fields"].items()}
    assert (guesses["name"], guesses["cameras"]) == ("démos", ["obs/a_image", "obs/b_image"])
    address = page.redirect_chain[-1][0]
    corrected = guesses | {"cameras": ["obs/b_image"], "orientation": "mirror", "rate": "5", "prompt": "lift"}
    for wrong in ({"action": []}, {"rate": "nan"}, {"state": ["nothing"]}):
        assert member.post(address, corrected | wrong).context["errors"].keys() == wrong.keys()
    assert not Run.objects.exists()
    member.post(address, corrected)
    run = work(Run.objects.get())
    assert run.result.items() >= {"dataset": "démos", "format": "HDF5", "episodes": 3, "frames": 18}.items()
    assert (run.warnings, run.result["read_as"]["state"]) == ([], guesses["state"])
    assert {"obs/a_image", "obs/object"} <= run.result["left_out"].keys()
    assert run.episodes.earliest("pk").total_reward == pytest.approx(demo["rewards"].sum(), rel=1e-12)
    first = recordings_of("démos")[0]
    assert (first.specs.camera_names, first.specs.control_dt) == (("b",), 0.2)
    assert_array_equal(stored_frames(first, "b"), demo["obs/b_image"][:, :, ::-1])
    assert list(storage().local_path("uploads").iterdir()) == []
    for page in (f"/runs/{run.pk}/", f"/datasets/{run.datasets.get().pk}/", f"/episodes/{run.episodes.first().pk}/"):
        assert member.get(page).status_code == 200


def test_what_cannot_be_previewed_is_explained(member, tmp_path, settings):
    hdf5(tmp_path / "in/a.hdf5")
    archive = zipped(tmp_path / "in", tmp_path / "a.zip")
    (tmp_path / "cut.zip").write_bytes(archive.read_bytes()[:500])
    (tmp_path / "notes.txt").write_text("hello")
    settings.IMPORT_LIMIT_BYTES = 1000
    for name, cause in (("cut.zip", "cut short"), ("a.zip", "the limit"), ("notes.txt", "holds no dataset")):
        with (tmp_path / name).open("rb") as file:
            for form in ({"file": file}, {"path": tmp_path / name}):
                page = member.post("/launch/import/", form, follow=True)
                assert (page.status_code, name in page.text, cause in page.text) == (422, True, True)
    assert stored_files() == []
    for path in ("", tmp_path / "absent", "a" * 5000, "absent/demo.hdf5"):
        assert member.post("/launch/import/", {"path": path}).context["errors"].keys() == {"path"}


@pytest.mark.usefixtures("runs_in_process")
def test_a_damaged_file_leaves_no_half_dataset_and_can_be_retried(tmp_path):
    root = write(write_lerobot, tmp_path, make(), version="v2.1")
    last = next(root.glob("videos/*/*/episode_000002.mp4"))
    whole = last.read_bytes()
    last.write_bytes(whole[:-999])
    run = run_now("import", path=str(root), name="ours")
    assert (run.status, last.relative_to(root).as_posix() in run.error) == ("failed", True)
    assert (Dataset.objects.count(), Episode.objects.count(), stored_files()) == (0, 0, [])
    last.write_bytes(whole)
    lifecycle.retry(run)
    assert work(run).result["episodes"] == 3


@pytest.mark.usefixtures("runs_in_process")
def test_our_own_download_comes_back_byte_for_byte(member, tmp_path):
    original = dataset("original", make(), stride=4)
    download = member.get(f"/datasets/{original.pk}/download")
    (tmp_path / "original.zip").write_bytes(b"".join(download.streaming_content))
    run = run_now("import", path=str(tmp_path / "original.zip"))
    assert (run.error, run.warnings) == ("", [])

    def contents(name):
        episodes = Dataset.objects.get(name=name).ordered_episodes()
        return [[(name, file.read_bytes()) for name, file in storage().files_in(each.path)] for each in episodes]

    assert contents(run.result["dataset"]) == contents("original")


@pytest.mark.usefixtures("runs_in_process")
def test_a_damaged_download_is_refused(tmp_path):
    folder = storage().local_path(dataset("original", make()).ordered_episodes().last().path)
    video = folder / "frames/wrist.mp4"
    video.write_bytes(video.read_bytes()[:-5000])
    assert "2/frames/wrist.mp4" in run_now("import", path=str(folder.parent)).error


@pytest.mark.usefixtures("runs_in_process")
def test_kinder_hdf5_becomes_its_tfds_layout_in_one_launch(tmp_path):
    written = hdf5(tmp_path / "a.hdf5", KINDER, ["image"], data_type="demo")
    with h5py.File(tmp_path / "a.hdf5", "r+") as file:
        for number, demo in written.items():
            del file[f"data/demo_{number}/actions"]
            file[f"data/demo_{number}/actions"] = demo["actions"][:, :5]
    run_now("import", path=str(tmp_path / "a.hdf5"), rlds_layout="planning_twodim_dataset")
    run = work(Run.objects.get(kind="export"))
    root = next(storage().local_path(run.result["folder"]).rglob("features.json")).parent
    for demo, episode in zip(written.values(), read_rlds(root)[1], strict=True):
        assert_array_equal(episode["steps/observation/base_image"], demo["obs/image"])
        assert_array_equal(episode["steps/action"], demo["actions"][:, :5].astype("f4"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Answers as the Hugging Face Hub does, for one dataset. Yields the files that were fetched."""
    root, commit, fetched = write(write_lerobot, tmp_path, make(), version="v2.1"), "1" * 40, []
    files = {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()}
    listing = {"id": "lab/cups", "sha": commit, "siblings": [{"rfilename": "meta/info.json"}]}  # as in a large one
    tree = [{"type": "file", "path": name, "size": len(data), "oid": "0" * 40} for name, data in files.items()]
    answers = {f"/datasets/lab/cups/resolve/{commit}/{name}": data for name, data in files.items()}
    answers["/api/datasets/lab/cups"] = answers[f"/api/datasets/lab/cups/revision/{commit}"] = json.dumps(
        listing
    ).encode()
    answers[f"/api/datasets/lab/cups/tree/{commit}"] = json.dumps(tree).encode()

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = answers.get(unquote(self.path.partition("?")[0]), b"")
            self.send_response(200 if body else 404)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha256(body).hexdigest()[:40])
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            fetched.append(self.path)
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield fetched
        server.shutdown()


def test_a_camera_that_is_left_out_needs_no_room_for_its_downloads(hub, tmp_path):
    videos = sum(file.stat().st_size for file in tmp_path.rglob("observation.images.wrist/*.mp4"))
    source = open_source("hf://lab/cups", tmp_path / "downloads", Warnings())
    cameras = {name for name, key in source.keys.items() if key.kind == "camera"}
    assert source.download_bytes(cameras) - source.download_bytes(cameras - {"observation.images.wrist"}) == videos > 0


def test_lerobot_by_hugging_face_id(member, hub, monkeypatch):
    page = member.post("/launch/import/", {"path": "lab/cups"}, follow=True)
    assert page.context["seen"].count == 3
    assert not [name for name in hub if "episode_000002" in name]
    assert run_now("import", path="lab/cups").result["frames"] == 38
    assert_array_equal(stored_frames(recordings_of("cups")[2], "wrist"), make()[2].frames["wrist"][:-1])
    assert "'lab/absent'" in run_now("import", path="hf://lab/absent").error
    with closed_port() as port:
        monkeypatch.setenv("HF_ENDPOINT", endpoint := f"http://127.0.0.1:{port}")
        assert endpoint in run_now("import", path="hf://lab/cups").error
