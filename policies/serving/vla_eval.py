"""What a vla-eval server's hello asks of the benchmark. Its own harness would set the benchmark up accordingly."""

from typing import Any

from policies.action_checks import takes_absolute_targets
from policies.checks import SERVER_REQUESTS, Check
from policies.serving.metadata import Metadata
from rollyard.policy.mapping import ObservationMapping
from rollyard.specs import Specs

_ABSOLUTE = "absolute_action"


def check_requests(hello: Metadata, mapping: ObservationMapping, specs: Specs) -> list[Check]:
    asked = {name: value for name, value in _section(hello, "observation_params").items() if value not in (False, None)}
    position = _section(_section(hello, "action_spec"), "position")
    if (_ABSOLUTE in asked or position.get("format") == "absolute_xyz") and not takes_absolute_targets(specs):
        detail = (
            f"The server gives absolute poses ({_ABSOLUTE}), and this benchmark would execute them as "
            f"{', '.join(specs.action.names)}. Use a benchmark whose control is cartesian. If these are absolute "
            "poses after all, waive 'server requests'."
        )
        return [Check(SERVER_REQUESTS, "mismatch", detail)]
    provided = {
        _ABSOLUTE: True,
        "send_state": bool(mapping.state and specs.state.size),
        "send_wrist_image": any("wrist" in each.key[-1] for each in mapping.cameras),
    }
    if lacking := [f"{name}={value}" for name, value in asked.items() if not provided.get(name)]:
        detail = f"The server asks for {', '.join(lacking)}, which this benchmark does not provide."
        return [Check(SERVER_REQUESTS, "suspect", detail)]
    return [Check(SERVER_REQUESTS, "ok", f"The server asks for {', '.join(asked) or 'nothing'}, and gets it.")]


def _section(within: dict[str, Any], name: str) -> dict[str, Any]:
    return within[name] if isinstance(within.get(name), dict) else {}
