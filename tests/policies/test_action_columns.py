"""A mapping takes the action out of a wider reply."""

from contextlib import closing

import numpy as np
import pytest

from policies.base import PolicyError, PolicyUnusable, blank_observation
from policies.serving.layouts import LAYOUTS, OWN
from policies.serving.remote import Endpoint, RemotePolicy
from policies.serving.server import Serving, open_server
from rollyard.keys import EpisodeKey
from rollyard.policy.mapping import ObservationMapping
from tests.support.helpers import constant, external_server
from tests.support.stamping import Stamping, specs_of

CHOOSING = ObservationMapping.model_validate(OWN.model_dump() | {"reply_size": 4, "action_columns": [3, 0]})


def first_action(mapping, sent, size):
    specs, key = specs_of(action=size, cameras=["base"]), EpisodeKey(task="t", split="train", seed=0, index=0)
    with (
        external_server(constant(np.arange(sent) / 16)) as (url, _),
        closing(RemotePolicy(Endpoint(url, mapping=mapping))) as policy,
    ):
        return (16 * policy.session(key, specs).act(blank_observation(specs)).actions[0]).tolist()


@pytest.mark.parametrize("name", ["kinder", "kinder_wrist"])
def test_kinder_takes_the_first_of_its_forks_11_columns_and_no_other_wrong_size(name):
    assert first_action(LAYOUTS[name], 11, 5) == first_action(LAYOUTS[name], 5, 5) == [0, 1, 2, 3, 4]
    assert first_action(LAYOUTS[name], 11, 11) == list(range(11))
    with pytest.raises(PolicyError, match=r"shape \(8, 7\); the simulator needs \(steps, 5\) or \(steps, 11\)"):
        first_action(LAYOUTS[name], 7, 5)
    with pytest.raises(PolicyError, match=r"needs \(steps, 12\)$"):
        first_action(LAYOUTS[name], 11, 12)


def test_columns_are_taken_in_the_order_given_and_must_fit_both_sides():
    assert first_action(CHOOSING, 4, 2) == [3, 0]
    with pytest.raises(PolicyError, match=r"needs \(steps, 4\)$"):
        first_action(CHOOSING, 2, 2)
    with pytest.raises(PolicyUnusable, match="selects 2 action columns, and the action has 3 values"):
        first_action(CHOOSING, 4, 3)
    for reply_size in (None, 3):
        with pytest.raises(ValueError, match="need a reply_size above 3"):
            ObservationMapping(name="short", reply_size=reply_size, action_columns=[3, 0])
    with pytest.raises(PolicyUnusable, match="cannot be applied in reverse"):
        open_server(Stamping(), "openpi", "127.0.0.1", 0, Serving(mapping=CHOOSING))
