"""The requirements that this host meets."""

import importlib.util

from jobs.catalog import installations
from jobs.kind import run_kinds
from jobs.models.requirements import RENDERER, Requirement
from jobs.recipes import commands, config
from jobs.serving.source import policy_sources
from policies.registry import backends
from simulators.registry import simulators


def of_this_host(*, renders: bool) -> list[Requirement]:
    packages = filter(importlib.util.find_spec, ("jax", "torch", "transformers"))
    found = [Requirement("package", name) for name in packages]
    if renders:
        found.append(RENDERER)
    found += [installations.requirement(name) for name in simulators.loaded() if installations.of(name).ready]
    found += [Requirement("back end", name) for name in backends.loaded() if name not in backends.built_in]
    for registry in (run_kinds, policy_sources):
        found += [Requirement(registry.what, name) for name in registry.loaded() if name not in registry.built_in]
    recipes = config.load().recipes.values()
    found += [Requirement("recipe", each.name) for each in recipes if not commands.host_problem(each)]
    return found + [requirement for kind in run_kinds.loaded().values() for requirement in kind.provided_here()]
