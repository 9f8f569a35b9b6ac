"""Tags and notes, given to each way of launching."""

import io
import json

import pytest
from django.core.management import call_command

from jobs.models import Run, Tag

EVALUATION = {"policy": "zero", "benchmark": "metaworld/demo", "episodes": 1}


def labels():
    return [(sorted(tag.name for tag in run.tags.all()), run.notes) for run in Run.objects.order_by("pk")]


def post(member, **body):
    return member.post("/api/v1/runs", {"kind": "evaluate", "params": EVALUATION} | body, "application/json")


def test_the_api_and_the_command_label_a_run_and_leave_its_parameters_alone(records, member):
    assert post(member, tags=["ablation", " lr 3e-4 ", "ablation"], notes="First\r\ntry").status_code == 201
    output = io.StringIO()
    pairs = [f"{name}={value}" for name, value in EVALUATION.items()]
    call_command("launch", "evaluate", *pairs, "tags=a, b", "notes=x=1, y=2", stdout=output, stderr=io.StringIO())
    assert labels() == [(["ablation", "lr 3e-4"], "First\ntry"), (["a", "b"], "x=1, y=2")]
    assert not {"tags", "notes"} & json.loads(output.getvalue())["params"].keys()


@pytest.mark.parametrize(
    ("field", "value"),
    [("tags", ["x" * 41]), ("tags", [str(number) for number in range(31)]), ("tags", ["a\nb"]), ("notes", "a\0")],
)
def test_a_bad_label_is_named_and_nothing_is_queued(records, member, field, value):
    reply = post(member, **{"tags": ["fine"], field: value})
    assert (reply.status_code, list(reply.json()["errors"])) == (422, [field])
    assert not Run.objects.exists() and not Tag.objects.exists()


@pytest.mark.parametrize(
    ("address", "form", "runs"),
    [
        ("/launch/evaluate/", EVALUATION, 1),
        ("/launch/sweep/", {"policies": ["zero", "expert"], "benchmarks": ["metaworld/demo"]}, 2),
        ("/launch/", {"collect.benchmark": "metaworld/demo"}, 3),
    ],
)
def test_a_form_labels_every_run_that_it_launches(records, member, address, form, runs):
    assert 'name="tags" value=""' in member.get(address).text
    refused = member.post(address, form | {"tags": f"b, {'x' * 41}", "notes": "Why"})
    assert refused.status_code == 422 and "at most 40 characters" in refused.text and 'value="Why"' in refused.text
    assert member.post(address, form | {"tags": "b, a", "notes": "Why"}).status_code == 302
    assert labels() == [(["a", "b"], "Why")] * runs
