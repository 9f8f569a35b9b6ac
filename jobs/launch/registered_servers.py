"""A running policy server, registered under a name. It is listed, evaluated and ranked like a checkpoint."""

import hashlib
import re
from collections.abc import Mapping
from typing import Annotated, Any

from django.contrib.auth.models import User
from django.db import transaction
from pydantic import AfterValidator, Field, SecretStr

from jobs.catalog import outputs
from jobs.errors import BadParameters
from jobs.launch import allowlist
from jobs.models import Checkpoint, Output, Run
from jobs.models.checkpoints import ServerInfo
from jobs.params import NOT_A_FLAG, Line, NewName, Params, PolicyName, field, is_url, validate
from jobs.recipes.config import find_mapping
from policies.serving.clients import ProtocolName

SETTINGS = ("url", "protocol", "layout", "key_parameter", "connections", "varying_metadata")  # shown and edited


def _an_address(text: str) -> str:
    if not is_url(text):
        raise ValueError("A policy server's address looks like ws://host:8000")
    return text


def _fits_a_header(key: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]{1,1000}", key.get_secret_value()):
        raise ValueError("A key has up to 1000 ASCII characters, and no spaces")
    return key


class _Name(Params):
    name: NewName = field(title="Name", description="Its results share a row, so give each model a name of its own.")


class _Settings(Params):
    url: Annotated[PolicyName, AfterValidator(_an_address)] = field(
        title="Address", description="As the workers reach it, such as ws://gpu-1:8000.", allowlist="address"
    )
    protocol: ProtocolName = field("openpi", title="Protocol")
    layout: Line | None = field(
        None, title="Observation mapping", description="Leave empty for each benchmark's usual one.", choices="layout"
    )
    api_key: Annotated[SecretStr, AfterValidator(_fits_a_header)] | None = field(
        None, title="API key", description="Optional. It is sent only to this address, and never shown again."
    )
    key_parameter: Line | None = field(
        None,
        title="Key parameter",
        description="The query parameter in which the server wants its key, such as token. Empty sends it in a header.",
    )
    connections: Annotated[int, Field(ge=1, le=1000), NOT_A_FLAG] | None = field(
        None,
        title="Connections",
        description="How many episodes it may get at once, if it keeps no state between requests. "
        "Empty gives an external server one at a time.",
    )
    varying_metadata: Line | None = field(
        None,
        title="Varying metadata",
        description="Keys of its metadata that change while the model stays, such as session_id, with commas between. "
        "A change of any other key stops a run.",
    )


class ServerParams(_Settings, _Name):
    pass


class ServerEdit(_Settings):
    same_model: bool = field(
        False,
        title="The same model answers at the new address",
        description="Needed to change the address, because new results join those that the server has.",
    )


@transaction.atomic
def register(values: Mapping[str, Any], owner: User | None = None) -> Checkpoint:
    allowlist.check(owner, ServerParams, values)
    params = validate(ServerParams, values)
    outputs.reserve(Output.CHECKPOINT, params.name, None)
    colour = outputs.deliver(Output.CHECKPOINT, params.name, None).pk
    server = Checkpoint(name=params.name, bytes=0, step=0, colour=colour, info_json=_info(params, _mapping(params)))
    server.api_key = _key(params)
    server.save()
    return server


@transaction.atomic
def edit(
    server: Checkpoint, changes: Mapping[str, Any], user: User | None = None, seen: Mapping[str, str] | None = None
) -> Checkpoint:
    """A setting that `changes` lacks stays, and None clears one. `seen` is the `as_text` that the editor began with."""
    server = Checkpoint.objects.select_for_update().get(pk=server.pk)
    if seen is not None:
        _refuse_conflicts(changes, seen, as_text(server))
    stored = _settings(server)
    allowlist.check(user, ServerEdit, changes)
    params = validate(ServerEdit, stored | dict(changes))
    changed = [name for name in ("url", "protocol", "layout") if getattr(params, name) != stored[name]]
    if "url" in changed and server.encrypted_api_key and "api_key" not in changes:
        # Or any member could have the key sent to a server of their own.
        raise BadParameters({"api_key": "A key goes only to the address that it was typed for. Type it again."})
    _protect_results(server, changed, same_model=params.same_model)
    server.info_json |= _info(params, _mapping(params) if "layout" in changed else server.info_json["mapping"])
    if "api_key" in changes:
        server.api_key = _key(params)
    server.save(update_fields=["info_json", "encrypted_api_key"])
    return server


def as_text(server: Checkpoint) -> dict[str, str]:
    """Its settings as a form holds them. The key is replaced by a hash that changes with it."""
    mark = hashlib.sha256(server.encrypted_api_key.encode()).hexdigest()[:12]
    return {name: str(value or "") for name, value in _settings(server).items()} | {"api_key": mark}


def has_results(server: Checkpoint) -> bool:
    return server.fine_tunes.exists() or server.used_by.filter(episodes__outcome__in=("success", "failure")).exists()


def _refuse_conflicts(changes: Mapping[str, Any], seen: Mapping[str, str], now: Mapping[str, str]) -> None:
    relied_on = {*changes, "url"} if "api_key" in changes else set(changes)
    conflicts = {}
    for name in relied_on & now.keys():
        if now[name] not in (seen[name], str(changes.get(name, seen[name]) or "")):
            what = "the key" if name == "api_key" else f"this to '{now[name]}'"
            conflicts[name] = f"A colleague has just changed {what}. Check the form, and save again if yours is right."
    if conflicts:
        raise BadParameters(conflicts)


def _protect_results(server: Checkpoint, changed: list[str], *, same_model: bool) -> None:
    """One row of a leaderboard must not hold two policies."""
    if changed and (active := server.used_by.filter(status__in=Run.ACTIVE).first()):
        raise BadParameters({changed[0]: f"Run {active.pk} is using the server. Wait for it, or cancel it."})
    if not changed or not has_results(server):
        return
    if unlike := [name for name in changed if name != "url"]:
        advice = "Its results so far were made with the old value. Register the server under a new name."
        raise BadParameters(dict.fromkeys(unlike, advice))
    if not same_model:
        advice = "Confirm this, because new results will join the earlier ones. Another model needs a name of its own."
        raise BadParameters({"same_model": advice})


def _settings(server: Checkpoint) -> dict[str, Any]:
    stored = {**server.info_json, **server.info_json["config"]}
    return {name: stored.get(name) for name in SETTINGS}


def _info(params: _Settings, mapping: dict[str, Any] | None) -> dict[str, Any]:
    values = params.model_dump()
    return ServerInfo.model_validate(values | {"config": values, "mapping": mapping}).model_dump(mode="json")


def _mapping(params: _Settings) -> dict[str, Any] | None:
    return find_mapping(params.layout).model_dump(mode="json") if params.layout else None


def _key(params: _Settings) -> str:
    return params.api_key.get_secret_value() if params.api_key else ""
