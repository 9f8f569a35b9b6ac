import os
import signal
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any

from django.core.management import BaseCommand, CommandError, CommandParser

from episodes.keys import EpisodeKey
from episodes.recording import Recording
from episodes.registry import UnknownName
from episodes.specs import Specs
from jobs import benchmarks, hosting, storage
from jobs.errors import BadParameters, RunFailed
from jobs.executors.stage import SimulatorStage
from jobs.kinds.playing import PlayerParams
from jobs.models import Checkpoint, Episode
from jobs.params import EXPERT, ZERO, validate
from jobs.recipes.config import find_mapping
from jobs.rollout.loop import EpisodePlan
from jobs.rollout.servers import ServerFailed
from policies.base import Planner, PolicyError, PolicyUnusable
from policies.baselines import ZeroPlanner
from policies.checkpoint import CheckpointError
from policies.serving.listening import LOOPBACK, announce_and_serve
from policies.serving.mapping import MappingError
from policies.serving.server import PROTOCOLS, Serving, open_server
from webapp.management.arguments import port

KEY_VARIABLE = "ROLLYARD_POLICY_KEY"
_SCHEDULE = ("mode", "execute", "ensemble", "chunk_length", "growth")


class Command(BaseCommand):
    help = f"Serves a checkpoint, or `zero`, and prints the address. With {KEY_VARIABLE} set, clients need that key."
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("policy")
        parser.add_argument("--protocol", choices=PROTOCOLS, default="openpi")
        parser.add_argument("--port", type=port, default=8000, help="0 picks a free port")
        parser.add_argument("--host", default=LOOPBACK, help=f"set {KEY_VARIABLE} before you open it")
        parser.add_argument("--layout", default="rollyard", help="the key mapping that clients use")
        parser.add_argument("--prompt", help="for requests that have none, such as those of BEHAVIOR's evaluator")
        parser.add_argument(
            "--benchmark", help="whose specs to use, for `zero` or a checkpoint that does not know its own"
        )
        for name in _SCHEDULE:
            title = PlayerParams.model_fields[name].title
            parser.add_argument(f"--{name.replace('_', '-')}", help=f"{title}, for the behavior protocol")

    def handle(self, *args: Any, **options: Any) -> None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a recipe's server is stopped with us
        try:
            serving = _serving(options)
            with _planner(options["policy"], options["benchmark"]) as planner:
                announce_and_serve(open_server(planner, options["protocol"], options["host"], options["port"], serving))
        except (BadParameters, UnknownName, MappingError, PolicyUnusable) as error:
            raise CommandError(str(error), returncode=2) from error
        except (CheckpointError, RunFailed, ServerFailed, PolicyError) as error:
            raise CommandError(str(error)) from error
        except OSError as error:
            raise CommandError(f"Cannot listen on {options['host']}:{options['port']}: {error}") from error


def _serving(options: dict[str, Any]) -> Serving:
    given = {name: options[name] for name in _SCHEDULE if options[name] is not None}
    if given and options["protocol"] == "openpi":
        raise BadParameters({min(given): "In the openpi protocol the client gets whole chunks, so set this there."})
    schedule = validate(PlayerParams, {"policy": ZERO, **given}).schedule()
    if idle := schedule.idle_setting():
        raise BadParameters(dict([idle]))
    return Serving(find_mapping(options["layout"]), schedule, options["prompt"], os.environ.get(KEY_VARIABLE))


def _planner(policy: str, benchmark: str | None) -> AbstractContextManager[Planner]:
    if policy == EXPERT:
        raise BadParameters({"policy": "The expert reads the simulator's own state, so only `serve_sim` can offer it."})
    if policy == ZERO:
        return nullcontext(ZeroPlanner(_specs_of(benchmark or "metaworld/reach")))
    if not (checkpoint := Checkpoint.objects.filter(name=policy).first()):
        raise UnknownName("policy", policy, [ZERO, *Checkpoint.objects.values_list("name", flat=True)])
    if not (benchmark or checkpoint.info.get("specs")):
        raise BadParameters({"benchmark": f"{policy} does not say which cameras and state it takes, so name one."})
    return hosting.planner_of(checkpoint, _specs_of(benchmark) if benchmark and not checkpoint.is_ours else None)


def _specs_of(benchmark_name: str) -> Specs:
    benchmark = benchmarks.find(benchmark_name)
    if benchmark.has_own_evaluator:
        if (
            episode := Episode.objects.filter(run__benchmark=benchmark, run__params__has_key="recipe")
            .exclude(outcome="error")
            .first()
        ):
            return Recording(storage.local_path(episode.path)).specs
        raise BadParameters({"benchmark": f"The specs of {benchmark} are known only once its recipe has played it."})
    key = EpisodeKey(task=benchmark.tasks[0], split="train", seed=0, index=0)
    with closing(SimulatorStage(benchmark.simulator, benchmark.config)) as stage:
        return stage.client.reset(EpisodePlan(key, benchmark.max_steps).token()).specs
