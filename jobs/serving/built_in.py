"""The policy sources that come with Rollyard. Their names are stored for checkpoints that are being trained."""

from jobs.serving.baseline import Baseline
from jobs.serving.controller import Controller
from jobs.serving.corrected import Corrected
from jobs.serving.native import Native
from jobs.serving.recipe import RecipeServed
from jobs.serving.server import RunningServer
from jobs.serving.source import PolicySource

SOURCES: dict[str, type[PolicySource]] = {
    "baseline": Baseline,
    "native": Native,
    "recipe": RecipeServed,
    "server": RunningServer,
    "correction": Corrected,
    "controller": Controller,
}
