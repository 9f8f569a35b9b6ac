"""The parameters that say which policy acts in a rollout, and how. They come in groups, and their keys are flat."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from jobs.params import NOT_A_FLAG, ChunkSteps, Line, Listed, Params, PolicyName, addresses_in, field
from policies.chunking import USUAL_COEFFICIENT, USUAL_GUIDANCE, Mode, Schedule
from policies.serving.clients import ProtocolName

POLICY_HELP = "expert, zero, the name of a checkpoint or server, or a ws:// address."
ONLY_CONTROLLERS = "Only a controller on a vision-language model takes this."


def _feature_addresses(text: str) -> str:
    for address in addresses_in(text):
        parts = urlsplit(address)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.username:
            raise ValueError("A feature server's address looks like http://host:8100")
    return ",".join(addresses_in(text))


_FEATURE_HELP = "Addresses that share a controller's model, with commas between. If empty, each worker runs it."
FeatureServers = Annotated[
    Annotated[Listed, AfterValidator(_feature_addresses)] | None,
    field(title="Feature servers", description=_FEATURE_HELP, allowlist="addresses", advanced=True),
]


class _Named(Params):
    policy: PolicyName = field(title="Policy", description=POLICY_HELP, choices="policy")


class ChunkOptions(Params):
    execute: ChunkSteps | None = field(
        None,
        title="Actions executed per chunk",
        description="Leave empty for the checkpoint's own, or all of an external server's chunk.",
        advanced=True,
    )
    mode: Mode = field(
        "receding_horizon",
        title="Chunk execution",
        description="Temporal ensemble infers at every step and averages chunks. Receding temporal infers less often.",
        advanced=True,
    )
    ensemble: ChunkSteps | None = field(
        None,
        title="Ensemble size",
        description="Chunks averaged. Empty means all, or 3 for receding temporal.",
        advanced=True,
    )
    chunk_length: ChunkSteps | None = field(
        None, title="Ensemble window", description="Only this many actions of each chunk are averaged.", advanced=True
    )
    growth: Annotated[float, Field(ge=-10, le=10), NOT_A_FLAG] | None = field(
        None,
        title="Ensemble coefficient",
        description=f"Each newer chunk weighs exp(this) times more. Empty means {USUAL_COEFFICIENT}; ACT uses -0.01.",
        advanced=True,
    )
    guidance: Annotated[float, Field(gt=0, le=1000), NOT_A_FLAG] | None = field(
        None,
        title="Guidance",
        description=f"The maximum guidance weight of Real-Time Chunking. Empty means {USUAL_GUIDANCE:g}.",
        advanced=True,
    )

    def schedule(self, delay: int = 0) -> Schedule:
        return Schedule(self.mode, self.execute, delay, self.ensemble, self.chunk_length, self.growth, self.guidance)


class CorrectionOptions(Params):
    residual_scale: Annotated[float, Field(ge=0, le=10), NOT_A_FLAG] | None = field(
        None,
        title="Residual scale",
        description="Scales a residual head's output. Empty means 1, and 0 gives the base policy's own actions.",
        advanced=True,
    )
    delta_clip: Annotated[float, Field(gt=0), NOT_A_FLAG] | None = field(
        None,
        title="Residual limit",
        description="The most that a head may add to a value, before the scale.",
        advanced=True,
    )

    def unusual_correction(self) -> dict[str, float]:
        scale = None if self.residual_scale == 1 else self.residual_scale
        settings = {"residual_scale": scale, "delta_clip": self.delta_clip}
        return {name: value for name, value in settings.items() if value is not None}


class ServerOptions(Params):
    timeout: Annotated[float, Field(gt=0, le=3600), NOT_A_FLAG] = field(
        120, title="Reply deadline", description="Seconds that the policy may take for one reply.", advanced=True
    )
    protocol: ProtocolName = field("openpi", title="Server protocol", description="For a ws:// address.", advanced=True)
    connections: Annotated[int, Field(ge=1, le=1000), NOT_A_FLAG] | None = field(
        None,
        title="Connections",
        description="Episodes that an external server gets at once. Empty means one. Raise it only if it is stateless.",
        advanced=True,
    )
    layout: Line | None = field(
        None,
        title="Observation mapping",
        description="What the server at a ws:// address expects. The default is the benchmark's usual one.",
        choices="layout",
        advanced=True,
    )


class ControllerOptions(Params):
    perceive_every: ChunkSteps | None = field(
        None,
        title="Perceive every",
        description="Steps between a controller's calls to its model. For the expert, it marks those frames.",
        advanced=True,
    )
    wrong_name: bool = field(False, title="Tell a controller's model the wrong target, as a control", advanced=True)
    omit_features: bool = field(False, title="Leave a controller's features out of the recording", advanced=True)
    record_reference: bool = field(False, title="Record the cloned controller's log-probabilities", advanced=True)
    feature_servers: FeatureServers = None


class PolicyOptions(ControllerOptions, ServerOptions, CorrectionOptions, ChunkOptions, _Named):
    pass


# The options that a policy source takes only if its capabilities list them, and what is said otherwise.
RESTRICTED = {
    **{name: f"Only a ws:// policy takes a {name}." for name in ("layout", "protocol")},
    "connections": "Only an address, a registered server or a recipe's checkpoint takes this.",
    **dict.fromkeys(ControllerOptions.model_fields, ONLY_CONTROLLERS),
    **dict.fromkeys(CorrectionOptions.model_fields, "Only a residual head takes this."),
}
