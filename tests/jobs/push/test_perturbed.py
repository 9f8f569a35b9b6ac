"""A perturbed evaluation arrives as one, and cannot pass for a clean one."""

import pytest

from jobs.models import Run
from rollyard import pushing
from rollyard.errors import RollyardError
from tests.support.pushing import bundle_of, edited
from tests.support.uploading import signed_in


def test_it_keeps_its_condition(link, tmp_path):
    bundle = bundle_of(tmp_path, perturb="action_noise:0.2,blur:1")

    def without_parameter(files):
        for name in ("header.json", "description.json"):
            files[name]["params"]["perturb"] = None

    def without_any_mention(files):
        without_parameter(files)
        for name in filter(lambda name: name.endswith("episode.json"), files):
            files[name]["perturb"] = ""

    for change, cause in ((without_parameter, "perturbed otherwise"), (without_any_mention, "another perturb")):
        with pytest.raises(RollyardError, match=cause):
            pushing.send(signed_in("mia"), edited(bundle, change))
    run = Run.objects.get(pk=pushing.send(signed_in("mia"), bundle)["run_id"])
    assert {run.perturb, *run.episodes.values_list("perturb", flat=True)} == {"action_noise:0.2,blur:1"}
    assert run.title.endswith("under action_noise:0.2,blur:1") and not Run.evaluations().exists()
