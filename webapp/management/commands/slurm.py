import logging
import shlex
import shutil
import signal
import threading
from pathlib import Path
from typing import Any

from django.core.management import BaseCommand, CommandError, CommandParser

from jobs.processes.interpreter import handler_that_sets
from jobs.slurm import commands, config, service, submitter
from webapp.management.arguments import seconds


class Command(BaseCommand):
    help = "Submits workers to Slurm while work waits for them. Run it on a login node. See docs/slurm.md."
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--file", type=Path, help="the pools; the default is slurm.toml in the home")
        parser.add_argument(
            "--check", action="store_true", help="ask whether Slurm would take each pool's jobs, and end"
        )
        parser.add_argument("--poll-seconds", type=seconds, default=10, help="the time between two looks at the queue")

    def handle(self, *args: Any, **options: Any) -> None:
        pools = config.load(options["file"] or config.home_file())
        if not shutil.which("sbatch"):
            raise CommandError("This host has no sbatch. Run the command on a login node of the cluster.")
        if options["check"]:
            self._check(pools)
            return
        logging.getLogger("jobs.slurm").setLevel(logging.INFO)
        stopping = threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, handler_that_sets(stopping))
        self.stderr.write(
            f"Submitting to {', '.join(pools) or 'no pool'}. Ctrl-C stops that, and leaves the jobs alone.", str
        )
        service.serve(pools, options["poll_seconds"], stopping)

    def _check(self, pools: dict[str, config.Pool]) -> None:
        for name, pool in pools.items():
            self.stdout.write(f"{name}: up to {pool.max_jobs} × sbatch {shlex.join(pool.sbatch_options())}")
            try:
                submitter.require_shared_database(name, pool)
                commands.try_out(pool.sbatch_options())
                states = commands.states_of(pool.partition)
            except commands.SlurmFailed as error:
                raise CommandError(f"Slurm does not take the jobs of the pool {name}: {error}") from error
            if states and "up" not in states.values():
                closed = " and ".join(f"{partition} is {state}" for partition, state in states.items())
                raise CommandError(f"The jobs of the pool {name} would not start, since the partition {closed}.")
        self.stdout.write("Slurm would take these jobs. No job was started, so the set-up lines have not been run.")
