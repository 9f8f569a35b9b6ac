import signal
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from typing import Any

from django.core.management import BaseCommand, CommandError, CommandParser

from episodes.keys import EpisodeKey
from episodes.recording import Recording
from episodes.registry import UnknownName
from episodes.specs import Specs
from jobs import benchmarks, corrections, hosting, storage
from jobs.errors import BadParameters, RunFailed
from jobs.executors.stage import SimulatorStage
from jobs.external_servers import RelayedServer
from jobs.kinds.playing import ExternalServer, PlayerParams, policy_needs
from jobs.models import Checkpoint, Episode
from jobs.params import EXPERT, ZERO, validate
from jobs.recipes.config import find_mapping
from jobs.rollout.loop import EpisodePlan
from jobs.rollout.servers import ServerFailed
from policies.base import Planner, PolicyError, PolicyUnusable
from policies.baselines import ZeroPlanner
from policies.checkpoint import CheckpointError
from policies.serving.batching import BatchedPlanner
from policies.serving.listening import LOOPBACK, announce_and_serve
from policies.serving.mapping import MappingError
from policies.serving.server import PROTOCOLS, Serving, open_server
from webapp.management.arguments import key_for, port, slot_count

KEY_VARIABLE = "ROLLYARD_POLICY_KEY"
_SCHEDULE = ("mode", "execute", "ensemble", "chunk_length", "growth", "guidance", "residual_scale", "delta_clip")


class Command(BaseCommand):
    help = f"Serves a checkpoint, or `zero`, and prints the address. With {KEY_VARIABLE} set, clients need that key."
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("policy")
        parser.add_argument("--protocol", choices=PROTOCOLS, default="openpi")
        parser.add_argument("--port", type=port, default=8000, help="0 picks a free port")
        parser.add_argument("--host", default=LOOPBACK, help=f"any other needs {KEY_VARIABLE}")
        parser.add_argument("--layout", default="rollyard", help="the key mapping that clients use")
        parser.add_argument("--prompt", help="for requests that have none, such as those of BEHAVIOR's evaluator")
        parser.add_argument(
            "--benchmark", help="whose specs to use, for `zero` or a checkpoint that does not know its own"
        )
        parser.add_argument("--batch", type=slot_count, default=1, help="the most requests to compute together")
        for name in _SCHEDULE:
            title = PlayerParams.model_fields[name].title
            parser.add_argument(
                f"--{name.replace('_', '-')}", help=f"{title}, for the behavior protocol or a correction head"
            )

    def handle(self, *args: Any, **options: Any) -> None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a recipe's server is stopped with us
        try:
            checkpoint = _checkpoint(options["policy"])
            external = ExternalServer.behind(corrections.base_of(checkpoint).info) if checkpoint else None
            relayed = RelayedServer(external) if external else None
            with ExitStack() as opened:
                with relayed.turn() if relayed else nullcontext():
                    serving = _serving(options, checkpoint, relayed)
                    model = opened.enter_context(_planner(checkpoint, options["benchmark"], relayed))
                    planner = BatchedPlanner(model, options["batch"]) if options["batch"] > 1 else model
                    server = open_server(planner, options["protocol"], options["host"], options["port"], serving)
                announce_and_serve(server)
        except (BadParameters, UnknownName, MappingError, PolicyUnusable) as error:
            raise CommandError(str(error), returncode=2) from error
        except (CheckpointError, RunFailed, ServerFailed, PolicyError) as error:
            raise CommandError(str(error)) from error
        except OSError as error:
            raise CommandError(f"Cannot listen on {options['host']}:{options['port']}: {error}") from error


def _checkpoint(policy: str) -> Checkpoint | None:
    """None for `zero`."""
    if policy == EXPERT:
        raise BadParameters({"policy": "The expert reads the simulator's own state, so only `serve_sim` can offer it."})
    if (checkpoint := Checkpoint.objects.filter(name=policy).first()) or policy == ZERO:
        return checkpoint
    raise UnknownName("policy", policy, [ZERO, *Checkpoint.objects.values_list("name", flat=True)])


def _serving(options: dict[str, Any], checkpoint: Checkpoint | None, relayed: RelayedServer | None) -> Serving:
    given = {name: options[name] for name in _SCHEDULE if options[name] is not None}
    if given and options["protocol"] == "openpi" and not (checkpoint and checkpoint.is_correction):
        raise BadParameters({min(given): "In the openpi protocol the client gets whole chunks, so set this there."})
    policy_needs(params := validate(PlayerParams, {"policy": options["policy"], **given}))
    correction = corrections.correction_of(checkpoint, params, relayed) if checkpoint else None
    return Serving(
        find_mapping(options["layout"]),
        params.schedule(),
        options["prompt"],
        key_for(options["host"], KEY_VARIABLE),
        correction,
        model=f"{checkpoint.name}, of {checkpoint.created_at:%Y-%m-%d %H:%M:%S}" if checkpoint else ZERO,
        turn=relayed.turn if relayed else nullcontext,
    )


def _planner(
    checkpoint: Checkpoint | None, benchmark: str | None, relayed: RelayedServer | None
) -> AbstractContextManager[Planner]:
    if checkpoint is None:
        return nullcontext(ZeroPlanner(_specs_of(benchmark or "metaworld/reach")))
    served = corrections.base_of(checkpoint)
    if benchmark and not served.is_ours:
        return hosting.planner_of(served, _specs_of(benchmark), benchmarks.find(benchmark), relayed)
    if not checkpoint.info.get("specs"):
        raise BadParameters({"benchmark": f"{checkpoint} does not say which cameras and state it takes, so name one."})
    return hosting.planner_of(served, Specs.model_validate(checkpoint.info["specs"]), use=relayed)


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
