from contextlib import closing
from typing import Any

from django.core.management import BaseCommand, CommandError, CommandParser

from episodes.keys import EpisodeKey
from episodes.registry import UnknownName
from jobs import benchmarks, storage
from jobs.errors import BadParameters
from jobs.executors.stage import SimulatorStage
from jobs.models import Checkpoint
from jobs.params import EXPERT, ZERO
from jobs.rollout.loop import EpisodePlan
from policies.base import Model
from policies.baselines import ZeroModel
from policies.checkpoint import CheckpointError, load_model
from policies.serving.server import PROTOCOLS, serve_model
from webapp.management.arguments import LOOPBACK, port


class Command(BaseCommand):
    help = "Serves a checkpoint, or `zero`, and prints the address."
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("policy")
        parser.add_argument("--protocol", choices=PROTOCOLS, default="openpi")
        parser.add_argument("--port", type=port, default=8000, help="0 picks a free port")
        parser.add_argument("--host", default=LOOPBACK, help="the server checks no key, so open it with care")
        parser.add_argument("--benchmark", default="metaworld/reach", help="for `zero`: whose action size to use")

    def handle(self, *args: Any, **options: Any) -> None:
        try:
            model = _model(options["policy"], options["benchmark"])
            serve_model(model, options["protocol"], options["host"], options["port"])
        except (BadParameters, UnknownName) as error:
            raise CommandError(str(error), returncode=2) from error
        except CheckpointError as error:
            raise CommandError(str(error)) from error
        except OSError as error:
            raise CommandError(f"Cannot listen on {options['host']}:{options['port']}: {error}") from error


def _model(policy: str, benchmark_name: str) -> Model:
    if policy == EXPERT:
        raise BadParameters({"policy": "The expert reads the simulator's own state, so only `serve_sim` can offer it."})
    if policy == ZERO:
        benchmark = benchmarks.find(benchmark_name)
        key = EpisodeKey(task=benchmark.tasks[0], split="train", seed=0, index=0)
        with closing(SimulatorStage(benchmark.simulator, benchmark.config)) as stage:
            return ZeroModel(stage.client.reset(EpisodePlan(key, benchmark.max_steps).token()).specs)
    if checkpoint := Checkpoint.objects.filter(name=policy).first():
        return load_model(storage.local_path(checkpoint.path))
    raise UnknownName("policy", policy, [ZERO, *Checkpoint.objects.values_list("name", flat=True)])
