"""The factors that Rollyard knows, and which of them a benchmark offers."""

from episodes.registry import Registry
from simulators.perturbations.factor import Factor, Testbed

_BUILT_IN = {
    "scene": ("camera", "light", "table_colour", "distractors", "arm_start", "mass", "friction"),
    "pictures": ("blur", "noise", "brightness", "crop", "occlusion"),
    "cameras": ("freeze", "blank", "swap"),
    "vectors": ("state_noise", "state", "action_noise"),
    "instructions": ("prompt",),
}

factors: Registry[Factor] = Registry(
    "factor",
    "rollyard.factors",
    Factor,  # type: ignore[type-abstract]
    {name: f"simulators.perturbations.{file}:{name.upper()}" for file, names in _BUILT_IN.items() for name in names},
)


def obstacle(name: str, testbed: Testbed) -> str | None:
    """Why the benchmark does not offer this factor, as a sentence."""
    factor = factors.get(name)
    if factor.in_simulator and name not in testbed.simulator_factors:
        return f"The simulator of {testbed.name} does not offer the factor {name}."
    return factor.obstacle(testbed)


def offered(testbed: Testbed) -> tuple[dict[str, Factor], dict[str, str]]:
    """The factors that the benchmark offers, and for each of the others why not."""
    loaded = factors.loaded()
    why_not = {name: reason for name in loaded if (reason := obstacle(name, testbed))}
    return {name: factor for name, factor in loaded.items() if name not in why_not}, why_not
