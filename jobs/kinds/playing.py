"""Who plays, and how its chunks are executed: the parameters that every kind of rollout shares."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field

from jobs import outputs, server_turns
from jobs.errors import BadParameters
from jobs.models import Checkpoint, Output
from jobs.params import EXPERT, NOT_A_FLAG, ZERO, ChunkSteps, FeatureServers, Line, Params, PolicyName, field, is_url
from jobs.recipes import config
from policies.chunking import GUIDED, RECEDING, USUAL_GROWTH, USUAL_GUIDANCE, Mode, Schedule
from policies.registry import backends
from policies.serving.clients import CLIENTS, ProtocolName

POLICY_HELP = "expert, zero, the name of a checkpoint or server, or a ws:// address."
ONLY_ADDRESSES = "Only a ws:// policy takes a label."
ONLY_CONTROLLERS = "Only a controller on a vision-language model takes this."


def feature_servers_field() -> Any:
    return field(
        None,
        title="Feature servers",
        description="Addresses that share a controller's model, with commas between. Empty: each worker runs it.",
        reaches="addresses",
        advanced=True,
    )


@dataclass(frozen=True)
class ExternalServer:
    """A policy server that is not one of Rollyard's own back ends."""

    url: str  # empty if a recipe starts it
    connections: int | None = None  # as declared; above 1 says that it is stateless
    varying_metadata: tuple[str, ...] = ()  # keys whose change does not mean another model

    @classmethod
    def behind(cls, known: Mapping[str, Any]) -> "ExternalServer | None":
        """`known` is a checkpoint's info."""
        if known.get("backend") == Checkpoint.SERVER:
            varying = tuple(name.strip() for name in (known.get("varying_metadata") or "").split(",") if name.strip())
            return cls(known["config"]["url"], known.get("connections"), varying)
        if not known.get("recipe"):
            return None
        recipe = config.load().recipes.get(known["recipe"])
        serve = recipe.serve if recipe else None
        return cls("", serve.connections, serve.varying_metadata) if serve else cls("")


class PlayerParams(Params):
    policy: PolicyName = field(title="Policy", description=POLICY_HELP, choices="policy")
    execute: ChunkSteps | None = field(
        None,
        title="Actions executed per chunk",
        description="Leave empty for the checkpoint's own, or all of a foreign server's chunk.",
        advanced=True,
    )
    mode: Mode = field(
        "receding_horizon",
        title="Chunk execution",
        description="Temporal ensemble plans at every step and blends the chunks. Receding temporal plans less often.",
        advanced=True,
    )
    ensemble: ChunkSteps | None = field(
        None, title="Chunks blended", description="Empty means all, or 3 for receding temporal.", advanced=True
    )
    chunk_length: ChunkSteps | None = field(
        None, title="Rows blended", description="A blend ignores a chunk's later rows. Empty keeps all.", advanced=True
    )
    growth: Annotated[float, Field(ge=-10, le=10), NOT_A_FLAG] | None = field(
        None,
        title="Growth of weights",
        description=f"Each newer chunk weighs exp(this) times more. Empty means {USUAL_GROWTH}; ACT uses -0.01.",
        advanced=True,
    )
    guidance: Annotated[float, Field(gt=0, le=1000), NOT_A_FLAG] | None = field(
        None,
        title="Guidance",
        description=f"The most that Real-Time Chunking steers. Empty means {USUAL_GUIDANCE:g}.",
        advanced=True,
    )
    residual_scale: Annotated[float, Field(ge=0, le=10), NOT_A_FLAG] | None = field(
        None,
        title="Residual scale",
        description="Of a correction head. Empty means 1; 0 plays just the base.",
        advanced=True,
    )
    delta_clip: Annotated[float, Field(gt=0), NOT_A_FLAG] | None = field(
        None,
        title="Residual limit",
        description="The most that a head may add to a value, before the scale.",
        advanced=True,
    )
    timeout: Annotated[float, Field(gt=0, le=3600), NOT_A_FLAG] = field(
        120, title="Reply deadline", description="Seconds that the policy may take for one reply.", advanced=True
    )
    protocol: ProtocolName = field("openpi", title="Server protocol", description="Of a ws:// address.", advanced=True)
    connections: Annotated[int, Field(ge=1, le=1000), NOT_A_FLAG] | None = field(
        None,
        title="Connections",
        description="Episodes that an external server gets at once. Empty means one. Raise it only if it is stateless.",
        advanced=True,
    )
    layout: Line | None = field(
        None,
        title="Key mapping",
        description="What the server at a ws:// address expects. The default is the benchmark's usual one.",
        choices="layout",
        advanced=True,
    )
    perceive_every: ChunkSteps | None = field(
        None,
        title="Perceive every",
        description="Steps between a controller's calls to its model. For the expert, it marks those frames.",
        advanced=True,
    )
    wrong_name: bool = field(False, title="Tell a controller's model the wrong target, as a control", advanced=True)
    omit_features: bool = field(False, title="Leave a controller's features out of the recording", advanced=True)
    record_reference: bool = field(False, title="Record the cloned controller's log-probabilities", advanced=True)
    feature_servers: FeatureServers = feature_servers_field()

    def schedule(self, delay: int = 0) -> Schedule:
        return Schedule(self.mode, self.execute, delay, self.ensemble, self.chunk_length, self.growth, self.guidance)

    def external_server(self, known: Mapping[str, Any]) -> ExternalServer | None:
        server = ExternalServer(self.policy) if is_url(self.policy) else ExternalServer.behind(known)
        return replace(server, connections=self.connections) if server and self.connections else server

    def unusual_correction(self) -> dict[str, float]:
        settings = {
            "residual_scale": None if self.residual_scale == 1 else self.residual_scale,
            "delta_clip": self.delta_clip,
        }
        return {name: value for name, value in settings.items() if value is not None}


def policy_needs(params: PlayerParams, delay: int = 0) -> list[Output]:
    """Checks the policy as far as the records allow, and returns the checkpoint to wait for, if any."""
    schedule = params.schedule(delay)
    if idle := schedule.idle_setting():
        raise BadParameters(dict([idle]))
    for name, given in (("layout", params.layout), ("protocol", params.protocol != "openpi")):
        if given and not is_url(params.policy):
            raise BadParameters({name: f"Only a ws:// policy takes a {name}."})
    if params.layout:
        config.find_mapping(params.layout)
    if params.policy == EXPERT and delay:
        raise BadParameters({"delay": "The expert plans no chunks, so it cannot be delayed."})
    needs, known = [], {"protocol": params.protocol}
    if params.policy not in (EXPERT, ZERO) and not is_url(params.policy):
        needs = [outputs.find(Output.CHECKPOINT, params.policy, field="policy", also_known=(EXPERT, ZERO))]
        known = chunk_settings(needs[0])
    if params.connections and params.external_server(known) is None:
        raise BadParameters(
            {"connections": "Only an address, a registered server or a recipe's checkpoint takes this."}
        )
    _check_controller_settings(params, schedule, known.get("backend") == Checkpoint.CONTROLLER)
    for name in ("residual_scale", "delta_clip"):
        if getattr(params, name) is not None and not known.get("corrected"):
            raise BadParameters({name: "Only a correction head takes this."})
    if known.get("corrected") and params.mode != RECEDING:
        raise BadParameters({"mode": f"A head corrects the rows of one untouched chunk, so it needs {RECEDING}."})
    if params.mode == GUIDED and not (is_url(params.policy) or takes_guidance(known)):
        raise BadParameters({"mode": f"Only Rollyard's flow policy has {GUIDED}."})
    if params.policy not in (EXPERT, ZERO):
        _check_schedule(schedule, known)
    return needs


def server_fields(server: ExternalServer | None) -> dict[str, Any]:
    """Of a Run. One episode at a time holds until the server has advertised that it is Rollyard's own."""
    if server is None:
        return {}
    address = server_turns.address_of(server.url) if server.url else ""
    return {"server_address": address, "connections": server.connections or 1}


def server_of(params: PlayerParams) -> ExternalServer | None:
    if params.policy in (EXPERT, ZERO) or is_url(params.policy):
        return params.external_server({})
    return params.external_server(chunk_settings(outputs.find(Output.CHECKPOINT, params.policy, field="policy")))


def takes_guidance(known: dict[str, Any]) -> bool:
    return known.get("backend") == "flow" and not known.get("corrected")


def _check_controller_settings(params: PlayerParams, schedule: Schedule, is_controller: bool) -> None:
    if is_controller:
        for name in (*schedule.unusual(None), *["delay"] * bool(schedule.delay)):
            raise BadParameters({name: "A controller acts step by step, and plans no chunks."})
        return
    for name in ("perceive_every", "wrong_name", "omit_features", "record_reference", "feature_servers"):
        if getattr(params, name) and (name, params.policy) != ("perceive_every", EXPERT):
            raise BadParameters({name: ONLY_CONTROLLERS})


def _check_schedule(schedule: Schedule, known: dict[str, Any]) -> None:
    if CLIENTS[known.get("protocol", "openpi")].schedules_itself:
        for name in (*schedule.unusual(None), *["delay"] * bool(schedule.delay)):
            raise BadParameters({name: f"A {known['protocol']} server keeps its chunks to itself, so set this there."})
    if "horizon" in known and (problem := schedule.problem(known["horizon"], known["execute"])):
        raise BadParameters({"delay" if schedule.delay else "execute": problem})
    if (execute := schedule.steps_per_plan(2**31, None)) < schedule.delay:
        raise BadParameters({"delay": f"The delay must be at most execute, which is {execute}."})


def reinforced_from(output: Output) -> Output | None:
    if output.run and output.run.kind == "reinforce":
        return Output.objects.filter(kind=Output.CHECKPOINT, name=output.run.params["policy"]).first()
    return None


def chunk_settings(output: Output) -> dict[str, Any]:
    """The checkpoint's, or its preset's while it is being trained. A head has those of its base, and is `corrected`."""
    checkpoint = Checkpoint.objects.filter(name=output.name).first()
    params = output.run.params if output.run else {}
    if output.run and output.run.kind == "correct":
        base = Output.objects.filter(kind=Output.CHECKPOINT, name=params["policy"]).first()
        return (chunk_settings(base) if base else {}) | {"corrected": True}
    if checkpoint:
        return checkpoint.info
    if start := reinforced_from(output):
        return chunk_settings(start) | ({"adapter": True} if params["lora_rank"] else {})
    if params.get("recipe"):
        return {"recipe": params["recipe"]}
    if "vlm" in params:
        return {"backend": Checkpoint.CONTROLLER}
    for backend, entry in backends.load_all()[0].items():
        if preset := entry.presets.get(params.get("preset", "")):
            return preset.config.model_dump() | {"backend": backend}
    return {}
