"""`rollyard.evaluate` against a real `rollyard up`."""

import io
import threading
import zipfile
from contextlib import closing

import numpy as np
import pyarrow.parquet as pq
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import rollyard
from tests.support.helpers import wait_until
from tests.support.proxy import CuttableProxy
from tests.support.python_policies import Seeker, Still


def recorded_actions(site, run):
    episodes = site.api(f"episodes?run={run}")["items"]
    archives = [zipfile.ZipFile(io.BytesIO(site.fetch(each["download_url"]))) for each in episodes]
    files = [each.read(next(name for name in each.namelist() if name.endswith("steps.parquet"))) for each in archives]
    return [pq.read_table(io.BytesIO(each))["action"].drop_null().to_pylist() for each in files]


def test_a_policy_is_ranked_and_a_cut_connection_changes_no_episode(site, monkeypatch, capsys):
    threads, calls = set(), []

    class Cut(Seeker):
        def act(self, obs):
            threads.add(threading.current_thread())
            calls.append(obs["step"])
            if len(calls) == 25:  # for so long that the run goes back to the queue
                proxy.refusing = True
                threading.Timer(6, setattr, (proxy, "refusing", False)).start()
            if len(calls) in (3, 6, 9, 12, 25):
                proxy.cut()
            return super().act(obs)

    whole = rollyard.evaluate(Seeker, "toy/pair", name="seeker", episodes=3, repeatable=True, connections=2)
    assert (whole.policy, whole.episodes, whole.successes, whole.errors, whole.value) == ("seeker", 6, 6, 0, 1)
    said = capsys.readouterr().err
    assert whole.url in said and "the images front (32, 32, 3) and a state (2,). An action is (dx, dy)." in said
    assert whole.interval == pytest.approx((0.61, 1), abs=0.08)
    with closing(CuttableProxy(site.url)) as proxy:
        monkeypatch.setenv("ROLLYARD_URL", proxy.url)
        cut = rollyard.evaluate(Cut, "toy/pair", name="seeker", episodes=3)
    assert calls[:13] == [0, 1, 2] * 4 + [0] and len(calls) > 25 and threads == {threading.current_thread()}
    assert (cut.policy, cut.errors) == ("seeker:v2", 0)
    assert recorded_actions(site, cut.id) == recorded_actions(site, whole.id)
    rows = {row["policy"]: row for row in site.api("leaderboard?benchmark=toy/pair")["groups"][0]["rows"]}
    assert [(rows[name]["rank"], rows[name]["repeatable"]) for name in ("seeker", "seeker:v2")] == [
        (1, True),
        (1, False),
    ]
    assert b"a new version" in site.fetch(f"/checkpoints/{site.api('checkpoints')['items'][0]['id']}/")


def test_an_exception_ends_one_episode_and_a_history_holds_consecutive_steps(site):
    seen, episodes, secret = [], [], "hunter2"

    class Chunks:
        history, cameras = 3, ("front",)

        def reset(self):
            episodes.append(1)

        def act(self, obs):
            if len(episodes) == 2:
                raise KeyError("no such wrist") from OSError(f"https://me:{secret}@hub.invalid/wrist")
            seen.append(obs["images"]["front"][:, 0, 16, 1].tolist())  # the toy draws its step there
            assert obs["state"].shape == (3, 2)
            return {"actions": np.zeros((4, 2)), "latents": np.full(5, obs["step"])}

    result = rollyard.evaluate(Chunks, "toy/never", episodes=3, max_steps=10)
    assert (result.policy, result.episodes, result.errors) == ("Chunks", 3, 1)
    assert seen == [[0, 0, 0], [2, 3, 4], [6, 7, 8]] * 2
    (failed,) = site.api(f"episodes?run={result.id}&outcome=error")["items"]
    assert all(part in failed["error"] for part in ("Traceback", "test_evaluate.py", "KeyError: 'no such wrist'"))
    assert site.url.removeprefix("http") not in failed["error"]
    assert "https://***@hub.invalid" in failed["error"] and secret not in failed["error"]


def test_the_terminal_warns_of_wild_actions_and_a_lone_frame_is_called_the_final_one(site, capsys):
    class Wild(Still):
        def act(self, obs):
            return np.full(2, 50.0)

    result = rollyard.evaluate(Wild, "toy/never", episodes=1, max_steps=2, cameras=[])
    assert "100% of the actions lay far out of bounds" in capsys.readouterr().err
    (episode,) = site.api(f"episodes?run={result.id}")["items"]
    assert b"front: final frame only" in site.fetch(f"/episodes/{episode['id']}/")


def test_ctrl_c_cancels_the_run_and_only_workers_get_through_the_tunnel(site):
    statuses = []

    class Interrupted(Still):
        def act(self, obs):
            assert obs["images"] == {}
            for tunnel in range(1, 30):
                for end in ("worker", "control", "tickets/guess"):
                    headers = {"Authorization": f"Bearer {site.token}"}
                    with pytest.raises(InvalidStatus) as refusal:
                        connect(
                            f"ws{site.url[4:]}/api/v1/tunnels/{tunnel}/{end}", additional_headers=headers, proxy=None
                        )
                    statuses.append((end, refusal.value.response.status_code))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rollyard.evaluate(Interrupted, "toy/never")
    assert set(statuses) == {("worker", 401), ("worker", 503), ("control", 410), ("tickets/guess", 410)}
    wait_until(lambda: site.api("runs?policy=Interrupted")["items"][0]["status"] == "cancelled", 5)
    assert site.api("episodes?policy=Interrupted")["count"] == 0


@pytest.mark.parametrize(
    ("policy", "options", "cause"),
    [
        (Still, {"benchmark": "toy/pont"}, "toy/point"),
        (Still, {"episods": 3}, "episods: Unknown parameter"),
        (Still, {"name": "zero"}, "A name cannot be"),
        (Still, {"cameras": "front"}, "must be a list of names"),
        (Still, {"weights": "runs/missing.pt"}, "no such file"),
        (Still(), {"connections": 2}, "Give its class"),
        (dict, {}, "dict has no reset"),
        (type("Module", (), {"forward": abs, "__call__": abs})(), {}, "Module has no reset"),
        (lambda obs: obs, {}, "the methods reset"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing_behind(site, policy, options, cause):
    before = [site.api(route)["count"] for route in ("runs", "checkpoints")]
    with pytest.raises(rollyard.RollyardError, match=cause):
        rollyard.evaluate(policy, **{"benchmark": "toy/point"} | options)
    assert [site.api(route)["count"] for route in ("runs", "checkpoints")] == before


def test_a_wrong_address_token_or_version_is_said_plainly(site, monkeypatch):
    from rollyard import dashboard

    def refusal(url, token):
        with pytest.raises(rollyard.RollyardError) as raised:
            dashboard.Dashboard(url, token).get("runs")
        return str(raised.value)

    assert "does not accept ROLLYARD_TOKEN" in refusal(site.url, "ry_wrong")
    assert "should look like" in refusal("localhost:8000", site.token)
    monkeypatch.setattr(dashboard, "CLIENT_PROTOCOL", 0)
    assert refusal(f"{site.url}/runs/1/", site.token).endswith("Upgrade the client.")
    monkeypatch.delenv("ROLLYARD_URL")
    with pytest.raises(rollyard.RollyardError, match="Set ROLLYARD_URL"):
        rollyard.launch("evaluate")
