"""What members may have the server or a worker open. Nothing here connects anywhere: runs are only queued."""

import pytest
from django.conf import settings as django_settings

from jobs.errors import BadParameters
from jobs.kinds.register.spec import RegisterParams
from jobs.launch import allowlist
from jobs.launch.launching import launch
from jobs.models import Benchmark, Checkpoint, Run
from jobs.recipes import config
from jobs.recipes.parameters import params_model
from jobs.recipes.schema import Recipe
from jobs.storage import uploads
from tests.support.helpers import work
from webapp.access import member_named

EVALUATION = {"benchmark": "toy/point", "episodes": 1}


@pytest.fixture
def ada(records):
    return member_named("ada")


@pytest.fixture
def folders(tmp_path):
    for name in ("open/data", "open-too", "closed"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "demo.hdf5").touch()
    return tmp_path


def refusal(kind, owner, **params):
    with pytest.raises(BadParameters) as caught:
        launch(kind, params, owner=owner, inline=True)
    return str(caught.value)


def test_paths_must_lie_in_an_allowed_folder_once_links_are_followed(ada, folders):
    allowlist.allow("path", str(folders / "open"))
    (folders / "open/link").symlink_to(folders / "closed")
    (folders / "open/holder/deep").mkdir(parents=True)
    (folders / "open/holder/deep/demo.hdf5").symlink_to(folders / "closed/demo.hdf5")
    (folders / "open/data/itself").symlink_to(folders / "open/data")
    for outside in (
        "closed",
        "open-too",
        "open/../closed",
        "open/link",
        "open/link/demo.hdf5",
        "open/holder",
        "absent",
    ):
        assert "Members may not use" in refusal("import", ada, path=f"{folders}/{outside}")
        assert "Members may not use" in refusal("evaluate", ada, results=f"{folders}/{outside}", policy="any")
    assert launch("import", {"path": str(folders / "open/data")}, owner=ada, inline=True)
    assert launch("import", {"path": str(folders / "closed")}, owner=member_named("admin"), inline=True)
    allowlist.allow("path", "/")
    assert "own folders" in refusal("import", ada, path=str(django_settings.ROLLYARD_HOME / "secret_key"))


def test_the_import_pages_preview_nothing_outside(ada, folders, client):
    client.force_login(ada)
    where = {"path": str(folders / "closed/demo.hdf5")}
    for response in (client.post("/launch/import/", where), client.get("/launch/import/preview/", where)):
        assert response.status_code == 422 and "Members may not use that path" in response.text


def test_a_link_that_is_swapped_in_after_the_launch_is_not_followed(home, folders):
    allowlist.allow("path", str(folders / "open"))
    run = launch("import", {"path": str(folders / "open/data/demo.hdf5")}, owner=member_named("ada"), inline=True)
    (folders / "open/data/demo.hdf5").unlink()
    (folders / "open/data/demo.hdf5").symlink_to(folders / "closed/demo.hdf5")
    assert "Members may not use" in work(run).error


def test_an_upload_can_be_imported_but_never_loaded_as_a_model(ada):
    upload = uploads.receive("demo.hdf5", [b"data"])
    assert launch("import", {"path": str(upload)}, owner=ada, inline=True)
    allowlist.allow("path", "/")
    assert "own folders" in refusal("train", ada, dataset="any", vlm=str(upload.parent))
    with pytest.raises(BadParameters, match="own folders"):
        allowlist.check(ada, RegisterParams, {"path": str(upload.parent)})


def test_hosts_must_be_allowed_wherever_an_address_is_taken(ada, client, settings):
    assert launch("evaluate", EVALUATION | {"policy": "ws://127.0.0.1:9"}, owner=ada, inline=True)
    settings.PUBLIC_URL = "https://lab.test"
    allowlist.allow("host", "gpu-*.lab.test:8000")
    allowlist.allow("host", "gpu-*")
    assert launch("evaluate", EVALUATION | {"policy": "ws://GPU-1.lab.test:8000/a"}, owner=ada, inline=True)
    client.force_login(ada)
    for host in (
        "127.0.0.1:9",
        "gpu-1.lab.test:22",
        "gpu-1.lab.test.other.test:8000",
        "other.test#gpu-1.lab.test:8000",
    ):
        address = f"ws://{host}"
        assert "may not use the host" in refusal("evaluate", ada, **EVALUATION, policy=f" {address}")
        assert "may not use the host" in refusal("collect", ada, **EVALUATION, policy=address)
        assert "may not use the host" in refusal("correct", ada, dataset="any", policy=address)
        both = f"http://gpu-1.lab.test:8000,http://{host}"
        assert "may not use the host" in refusal("evaluate", ada, **EVALUATION, policy="any", feature_servers=both)
        for response in (
            client.post("/api/v1/servers", {"name": "x", "url": address}, content_type="application/json"),
            client.post("/launch/server/", {"name": "x", "url": address}),
            client.post("/launch/sweep/", {"policies": address, "benchmarks": "toy/point"}),
            client.post("/benchmarks/new/remote/", {"name": "x", "config.url": address, "config.tasks": "a"}),
        ):
            assert "may not use the host" in response.text
    disguised = {"name": "x", "config.url": "ws://gpu-1.lab.test:8000,@other.test", "config.tasks": "a"}
    client.post("/benchmarks/new/remote/", disguised)
    assert Run.objects.count() == 2 and not Checkpoint.objects.exists() and not Benchmark.objects.filter(name="x")


def test_members_cannot_name_code_to_load(ada, client):
    client.force_login(ada)
    for given in ({"config.env_id": "os:Any-v0"}, {"config.env_id": "Ant-v5", "config.options": '{"xml_file": "/x"}'}):
        assert "Only administrators" in client.post("/benchmarks/new/gymnasium/", {"name": "x"} | given).text
    assert "may not use the model" in refusal("train", ada, dataset="any", vlm="someone/model")
    allowlist.allow("model", "lerobot/*")
    recipe = Recipe(name="lerobot", python="python", **config.shipped("lerobot"))
    model = params_model(RegisterParams, recipe, recipe.parameters)
    (free,) = (name for name, each in recipe.parameters.items() if each.type == "text" and not each.pattern)
    allowlist.check(ada, model, {free: "lerobot/smolvla_base"})
    for name in ("someone/model", "lerobot/../../x", "/tmp"):
        with pytest.raises(BadParameters):
            allowlist.check(ada, model, {free: name})
