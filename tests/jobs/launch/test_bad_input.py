"""The form, the API and the command refuse the same things, name the field, and queue nothing."""

import io
import json

import pytest
from django.core.management import CommandError, call_command

from jobs.models import Output, Run
from tests.support import synthetic
from tests.support.helpers import rollyard

GOOD = {
    "collect": {"benchmark": "toy/point"},
    "train": {"dataset": "data"},
    "evaluate": {"benchmark": "toy/point", "policy": "policy"},
}
BAD_COUNTS = [0, -1, 2.5, float("nan"), float("inf"), 10**12, 10**40, "many", True]
CASES = [
    *[(kind, "episodes", count) for kind in ("collect", "evaluate") for count in BAD_COUNTS],
    *[("train", "steps", count) for count in BAD_COUNTS],
    *[("evaluate", "max_steps", count) for count in BAD_COUNTS],
    ("evaluate", "benchmark", "toy/pont"),
    ("evaluate", "policy", "nobody"),
    ("evaluate", "policy", "http://127.0.0.1:1"),
    ("evaluate", "policy", "ws://127.0.0.1:port"),
    ("evaluate", "policy", "ws://me:secret@127.0.0.1"),
    ("evaluate", "execute", 17),
    ("evaluate", "delay", 9),
    ("evaluate", "delay", -1),
    ("evaluate", "seed", -1),
    ("evaluate", "timeout", float("nan")),
    ("evaluate", "label", "only-for-servers"),
    ("collect", "noise", float("nan")),
    ("collect", "name", "data"),
    ("collect", "name", "a\x00b"),
    ("collect", "name", "x" * 101),
    ("train", "dataset", "nothing"),
    ("train", "preset", "huge"),
    ("train", "name", "expert"),
    ("train", "name", "policy"),
    ("train", "save_every", 1),
    ("train", "validate_on", "toy/pont"),
]


@pytest.fixture
def library(records):
    Output.objects.create(kind="dataset", name="data", ready=True)
    synthetic.checkpoint("policy")


def post(client, kind, params):
    return client.post("/api/v1/runs", json.dumps({"kind": kind, "params": params}), content_type="application/json")


def command(*arguments):
    call_command("launch", *arguments, stdout=(output := io.StringIO()), stderr=io.StringIO())
    return json.loads(output.getvalue())


@pytest.mark.parametrize(("kind", "field", "value"), CASES)
def test_refused_alike(library, member, kind, field, value):
    params = GOOD[kind] | {field: value}
    form, api = member.post(f"/launch/{kind}/", params), post(member, kind, params)
    with pytest.raises(CommandError) as refusal:
        command(kind, *(f"{key}={given}" for key, given in params.items()))
    assert (form.status_code, api.status_code, refusal.value.returncode) == (422, 422, 2)
    assert list(form.context["errors"]) == list(api.json()["errors"]) == [field]
    assert str(refusal.value) == f"{field}: {form.context['errors'][field]}"
    assert f'id="{field}-help" class="error"' in form.text
    assert not Run.objects.exists()


@pytest.mark.parametrize("kind", GOOD)
def test_accepted_alike(library, member, kind):
    assert member.post(f"/launch/{kind}/", GOOD[kind]).status_code == 302
    assert post(member, kind, GOOD[kind]).status_code == 201
    assert command(kind, *(f"{key}={value}" for key, value in GOOD[kind].items()))["status"] == "queued"
    first, *others = ({**run.params, "name": None} for run in Run.objects.all())
    assert others == [first, first]


def test_a_near_miss_gets_a_suggestion_and_an_unknown_key_the_known_ones(library, member):
    assert "Did you mean metaworld/reach" in post(member, "collect", {"benchmark": "metaworld/raech"}).json()["detail"]
    assert (
        "Known: benchmark, policy"
        in post(member, "collect", GOOD["collect"] | {"epsiodes": 3}).json()["errors"]["epsiodes"]
    )
    assert list(post(member, "dance", {}).json()["errors"]) == ["kind"]
    assert list(post(member, "collect", {"benchmark": "metaworld/mt50", "episodes": 9999}).json()["errors"]) == [
        "episodes"
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", b'\xef\xbb\xbf{\r\n"benchmark": "toy/point", "episodes": 3, "name": "no"}'),
        ("a.json", '{"benchmark": "toy/point", "episodes": 3.0, "name": "no"}'.encode("utf-16")),
        ("a.toml", b'benchmark = "toy/point"\nepisodes = 3\nname = "no"'),
        ("a.YML", b"benchmark: toy/point  # a comment\nepisodes: 3\nname: no\nmax_steps:\nseed: 5"),
    ],
)
def test_parameters_from_a_file_yield_to_those_on_the_line(records, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    params = command("collect", "seed=7", "--file", str(tmp_path / name))["params"]
    assert (params["episodes"], params["name"], params["seed"], params["max_steps"]) == (3, "no", 7, None)


@pytest.mark.parametrize(
    ("content", "cause"), [("{", "line 1"), ("[]", "must hold a map"), ('{"a": 1, "a": 2}', "twice")]
)
def test_a_bad_file_is_explained(records, tmp_path, content, cause):
    (tmp_path / "a.json").write_text(content)
    with pytest.raises(CommandError, match=f"file: .*{cause}"):
        command("collect", "--file", str(tmp_path / "a.json"))


def test_exit_codes_and_streams_of_the_real_command(own_home):
    good = rollyard(
        "launch", "evaluate", "--inline", "policy=expert", "benchmark=toy/point", "episodes=2", env=own_home
    )
    assert (good.returncode, json.loads(good.stdout)["result"]["successes"]) == (0, 2)
    assert "point #1: success" in good.stderr
    bad = rollyard("launch", "evaluate", "policy=expert", "benchmark=toy/point", "episodes=0", env=own_home)
    assert (bad.returncode, bad.stdout) == (2, "")
    assert "episodes: " in bad.stderr
    failed = rollyard("launch", "collect", "benchmark=toy/dies", "policy=zero", "episodes=1", "--inline", env=own_home)
    assert (failed.returncode, json.loads(failed.stdout)["status"]) == (1, "failed")
