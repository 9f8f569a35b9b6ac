"""`rollyard.stress` against a real `rollyard up`."""

import pytest

import rollyard
from tests.support.python_policies import Seeker


@pytest.mark.ci
def test_a_python_policy_is_stress_tested_through_the_tunnel(site, capsys):
    found = rollyard.stress(Seeker, "toy/pair", name="stressed", episodes=1, factors=["prompt:swap", "swap"])
    assert [(each["factor"], each["episodes"]) for each in found.conditions] == [("prompt", 2), ("swap", 2)]
    assert [each["text"] for each in found.findings if each["kind"] == "ignored"] == ["It ignores the instruction."]
    assert found.control["successes"] == 2 and "It ignores the instruction." in capsys.readouterr().err
    with pytest.raises(rollyard.RollyardError, match="does not offer"):
        rollyard.stress(Seeker, "toy/pair", name="stressed", factors="light")
