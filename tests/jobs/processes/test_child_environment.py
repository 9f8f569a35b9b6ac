"""What each kind of child process finds in its environment."""

import json
import os
import sys
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np
import pytest

from jobs.catalog.virtualenvs import Installation, InstallFailed
from jobs.processes import renderers
from jobs.processes.servers import ServerFailed, start_env_server, start_policy_server
from jobs.serving.features import HostedFeatures
from policies.controller.features import FeatureSpec
from simulators import gl
from simulators.registry import simulators
from tests.jobs.recipes.setting_up import write_recipes
from tests.support.helpers import rollyard, run_now

SECRETS = {
    *("AWS_SECRET_ACCESS_KEY", "ROLLYARD_SECRET_KEY", "ROLLYARD_WEBHOOK_SECRET", "PGPASSWORD", "SSH_AUTH_SOCK"),
    *("HF_TOKEN", "WANDB_API_KEY", "ROLLYARD_ENV_KEY", "ROLLYARD_FEATURE_KEY", "NVIDIA_API_KEY", "PIP_CLIENT_CERT"),
    *("LAB_UNHEARD_OF", "SITE_TOKEN"),
}
NEEDED = {"NCCL_SOCKET_IFNAME", "__EGL_VENDOR_LIBRARY_DIRS", "no_proxy", "CURL_CA_BUNDLE", "LANGUAGE", "HF_HOME"}
ADDED = {"SITE_LICENCE_SERVER", "LICENCE_KEY"}


class Spy:
    """Python source that notes the names in its environment, and ends its process."""

    def __init__(self, folder):
        self._file = folder / "seen.json"
        self.source = f"import json, os, pathlib\npathlib.Path('{self._file}').write_text(json.dumps(list(os.environ)))"
        self.source += "\nos._exit(1)"

    def secrets_seen(self):
        seen = set(json.loads(self._file.read_text()))
        assert seen >= NEEDED | ADDED
        return seen & {*SECRETS, "DATABASE_URL", "CELERY_BROKER_URL"}


@pytest.fixture
def spy(tmp_path, monkeypatch):
    for name in SECRETS | NEEDED | ADDED:
        monkeypatch.setenv(name, str(tmp_path / ("x" * 50)))
    monkeypatch.setenv("ROLLYARD_PASS_ENV", "SITE_*, LICENCE_KEY")
    return Spy(tmp_path)


def feature_server():
    with closing(HostedFeatures(FeatureSpec.model_construct(), None)) as features:
        features.ask(np.zeros((8, 8, 3), np.uint8), "cup")


@pytest.mark.parametrize(
    ("start", "its_own"),
    [
        pytest.param(lambda: start_env_server("toy_simulator:Toy", {}).url, {"ROLLYARD_ENV_KEY"}, id="env server"),
        pytest.param(lambda: start_policy_server("absent").url, set(), id="policy server"),
        pytest.param(feature_server, {"HF_TOKEN"}, id="feature server"),
        pytest.param(renderers.probe, set(), id="probe"),
    ],
)
def test_a_server_gets_no_secret_but_its_own(spy, tmp_path, monkeypatch, start, its_own):
    (tmp_path / "sitecustomize.py").write_text(spy.source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("DATABASE_URL", "secret")
    with suppress(ServerFailed, gl.NoRenderer):
        start()
    assert spy.secrets_seen() == its_own


def test_serve_sim_keeps_only_its_key(spy, tmp_path):
    in_the_server = f"import sys\nif 'rollyard.env.server' in sys.orig_argv: exec({spy.source!r})"
    (tmp_path / "sitecustomize.py").write_text(in_the_server)
    env = os.environ | {"ROLLYARD_HOME": str(tmp_path), "PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}
    rollyard("serve_sim", "toy", "--port", "0", env=env)
    assert spy.secrets_seen() == {"ROLLYARD_ENV_KEY"}


def test_a_recipe_gets_only_the_secrets_that_it_lists(home, spy, tmp_path, monkeypatch):
    tool = {"title": "Spy", "python": sys.executable, "checkpoints": {"finished": ["done"]}}
    tool |= {"train": {"command": ["-c", spy.source], "output": "out"}, "serve": {"command": ["unused"]}}
    file = write_recipes(tmp_path / "recipes.toml", plain=tool, logging=tool | {"pass_environment": ["WANDB_API_KEY"]})
    monkeypatch.setenv("ROLLYARD_RECIPES", str(file))
    for recipe, its_own in [("plain", set()), ("logging", {"WANDB_API_KEY"})]:
        run_now("train", recipe=recipe, name=recipe)
        assert spy.secrets_seen() == its_own


@pytest.mark.ci
def test_a_package_that_pip_builds_gets_only_pips_settings(spy, tmp_path, monkeypatch):
    (package := tmp_path / "package").mkdir()
    (package / "pyproject.toml").write_text("[build-system]\nrequires=[]\nbuild-backend='spy'\nbackend-path=['.']")
    (package / "spy.py").write_text(spy.source)
    (tmp_path / "pins.txt").write_text(str(package))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    with pytest.raises(InstallFailed):
        Installation("toy", replace(simulators.get("toy"), pins=tmp_path / "pins.txt"), tmp_path / "cache").ensure()
    assert spy.secrets_seen() == {"PIP_CLIENT_CERT"}
