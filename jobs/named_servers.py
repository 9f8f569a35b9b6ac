"""A running policy server, registered under a name. It is listed, evaluated and ranked like a checkpoint."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from django.contrib.auth.models import User
from django.db import transaction
from pydantic import AfterValidator, Field, SecretStr

from jobs import outputs, reach
from jobs.models import Checkpoint, Output
from jobs.params import NOT_A_FLAG, Line, NewName, Params, PolicyName, field, is_url, validate
from jobs.recipes.config import find_mapping
from policies.serving.clients import ProtocolName


def _an_address(text: str) -> str:
    if not is_url(text):
        raise ValueError("A policy server's address looks like ws://host:8000")
    return text


def _fits_a_header(key: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]{1,1000}", key.get_secret_value()):
        raise ValueError("A key has up to 1000 ASCII characters, and no spaces")
    return key


class ServerParams(Params):
    name: NewName = field(title="Name", description="Its results share a row, so give each model a name of its own.")
    url: Annotated[PolicyName, AfterValidator(_an_address)] = field(
        title="Address", description="As the workers reach it, such as ws://gpu-1:8000.", reaches="address"
    )
    protocol: ProtocolName = field("openpi", title="Protocol")
    layout: Line | None = field(
        None, title="Key mapping", description="Leave empty for each benchmark's usual one.", choices="layout"
    )
    api_key: Annotated[SecretStr, AfterValidator(_fits_a_header)] | None = field(
        None, title="API key", description="Optional. It is sent only to this address, and never shown again."
    )
    connections: Annotated[int, Field(ge=1, le=1000), NOT_A_FLAG] | None = field(
        None,
        title="Connections",
        description="How many episodes it may get at once, if it keeps no state between requests. "
        "Empty gives an external server one at a time.",
    )


@transaction.atomic
def register(values: Mapping[str, Any], owner: User | None = None) -> Checkpoint:
    reach.check(owner, ServerParams, values)
    params = validate(ServerParams, values)
    mapping = find_mapping(params.layout).model_dump(mode="json") if params.layout else None
    outputs.reserve(Output.CHECKPOINT, params.name, None)
    server = Checkpoint(
        name=params.name,
        bytes=0,
        step=0,
        colour=outputs.deliver(Output.CHECKPOINT, params.name, None).pk,
        info={
            "backend": Checkpoint.SERVER,
            "protocol": params.protocol,
            "mapping": mapping,
            "connections": params.connections,
            "config": params.model_dump(include={"url", "protocol", "layout"}),
            "lineage": {},
        },
    )
    server.api_key = params.api_key.get_secret_value() if params.api_key else ""
    server.save()
    return server
