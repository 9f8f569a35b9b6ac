import signal
from contextlib import ExitStack, closing, nullcontext
from typing import Any

from django.core.management import BaseCommand, CommandError, CommandParser

from jobs.catalog import benchmarks
from jobs.errors import BadParameters
from jobs.models import Episode
from jobs.params import validate
from jobs.processes.servers import ServerFailed
from jobs.recipes.config import find_mapping
from jobs.rollout.settings import EpisodeSettings
from jobs.serving.external_servers import RelayedServer
from jobs.serving.options import PolicyOptions
from jobs.serving.simulator import SimulatorHandle
from jobs.serving.source import OpenChunkPolicy, PolicySource, resolve
from jobs.storage import storage
from policies.base import PolicyError, PolicyUnusable
from policies.checkpoint import CheckpointError
from policies.serving.batching import BatchedChunkPolicy
from policies.serving.server import PROTOCOLS, Serving, open_server
from rollyard.keys import EpisodeKey
from rollyard.policy.mapping import MappingError
from rollyard.policy.websocket_server import announce_and_serve
from rollyard.recording import Recording
from rollyard.specs import Specs
from webapp.management.arguments import add_address, key_for, slot_count

KEY_VARIABLE = "ROLLYARD_POLICY_KEY"
_SCHEDULE = ("mode", "execute", "ensemble", "chunk_length", "growth", "guidance", "residual_scale", "delta_clip")


class Command(BaseCommand):
    help = f"Serves a checkpoint, or `zero`, and prints the address. With {KEY_VARIABLE} set, clients need that key."
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("policy")
        parser.add_argument("--protocol", choices=PROTOCOLS, default="openpi")
        add_address(parser, 8000, KEY_VARIABLE)
        parser.add_argument("--layout", default="rollyard", help="the observation mapping that clients use")
        parser.add_argument("--prompt", help="the prompt for requests that have none, such as BEHAVIOR's")
        parser.add_argument(
            "--benchmark", help="take the cameras and state from it, for `zero` or a checkpoint without specs"
        )
        parser.add_argument("--batch", type=slot_count, default=1, help="the largest batch of requests")
        for name in _SCHEDULE:
            title = PolicyOptions.model_fields[name].title
            parser.add_argument(
                f"--{name.replace('_', '-')}", help=f"{title}, for the behavior protocol or a residual head"
            )

    def handle(self, *args: Any, **options: Any) -> None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a recipe's server is stopped with us
        if (source := resolve(options["policy"])).capabilities.privileged:
            raise BadParameters({"policy": "The expert reads the simulator's state, so only `serve_sim` can offer it."})
        try:
            relayed = RelayedServer(external) if (external := source.external_server()) else None
            with ExitStack() as opened:
                with relayed.turn() if relayed else nullcontext():
                    serving = _serving(options, source, relayed)
                    model = opened.enter_context(_chunk_policy(source, options["benchmark"], relayed))
                    policy = BatchedChunkPolicy(model, options["batch"]) if options["batch"] > 1 else model
                    server = open_server(policy, options["protocol"], options["host"], options["port"], serving)
                announce_and_serve(server)
        except (MappingError, PolicyUnusable) as error:
            raise CommandError(str(error), returncode=2) from error
        except (CheckpointError, ServerFailed, PolicyError) as error:
            raise CommandError(str(error)) from error
        except OSError as error:
            raise CommandError(f"Cannot listen on {options['host']}:{options['port']}: {error}") from error


def _serving(options: dict[str, Any], source: PolicySource, relayed: RelayedServer | None) -> Serving:
    given = {name: options[name] for name in _SCHEDULE if options[name] is not None}
    source.check(params := validate(PolicyOptions, {"policy": source.name, **given}))
    correction, checkpoint = source.correction(params, relayed), source.checkpoint
    if given and options["protocol"] == "openpi" and not correction:
        raise BadParameters({min(given): "In the openpi protocol the client gets whole chunks, so set this there."})
    return Serving(
        find_mapping(options["layout"]),
        params.schedule(),
        options["prompt"],
        key_for(options["host"], KEY_VARIABLE),
        correction,
        model=f"{checkpoint.name}, of {checkpoint.created_at:%Y-%m-%d %H:%M:%S}" if checkpoint else source.name,
        turn=relayed.turn if relayed else nullcontext,
    )


def _chunk_policy(source: PolicySource, benchmark: str | None, relayed: RelayedServer | None) -> OpenChunkPolicy:
    benchmark = benchmark or ("metaworld/reach" if source.checkpoint is None and not relayed else None)
    if benchmark and not source.capabilities.fixed_cameras:
        return source.chunk_policy(_specs_of(benchmark), relayed, benchmarks.find(benchmark))
    if not (specs := source.stored.info.specs):
        raise BadParameters({"benchmark": f"{source.name} does not say which cameras and state it takes, so name one."})
    return source.chunk_policy(specs, relayed)


def _specs_of(benchmark_name: str) -> Specs:
    benchmark = benchmarks.find(benchmark_name)
    if benchmark.has_own_evaluator:
        recorded = Episode.objects.filter(run__benchmark=benchmark, run__params__has_key="recipe")
        if episode := recorded.exclude(outcome="error").first():
            return Recording(storage().local_path(episode.path)).specs
        problem = f"The specs of {benchmark} are known only once its recipe has evaluated on it."
        raise BadParameters({"benchmark": problem})
    key = EpisodeKey(task=benchmark.tasks[0], split="train", seed=0, index=0)
    with closing(SimulatorHandle().use(benchmark)) as simulator:
        return simulator.client_or_failure().reset(EpisodeSettings(key, benchmark.max_steps).token()).specs
