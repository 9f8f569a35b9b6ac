import json
import os
from typing import Any

from django.core.management import BaseCommand, CommandError, CommandParser

from jobs.catalog import installations
from jobs.params import validate
from jobs.processes.interpreter import listed_python_environment
from jobs.processes.servers import ENV_SERVER
from rollyard.env import protocol
from simulators.registry import simulators
from webapp.management.arguments import add_address, key_for


class Command(BaseCommand):
    help = "Serves a simulator over the env protocol, and prints its address."
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("simulator")
        add_address(parser, 8001, protocol.KEY_VARIABLE)
        parser.add_argument("--config", type=json.loads, default={}, help='JSON, such as {"resolution": 128}')

    def handle(self, *args: Any, **options: Any) -> None:
        entry = simulators.get(options["simulator"])
        if entry.tunnelled:
            raise CommandError("Serve your own environment from Python, with rollyard.serve_env.")
        config = validate(entry.config, options["config"])
        key_for(options["host"], protocol.KEY_VARIABLE)
        if not (installation := installations.of(options["simulator"])).ready:
            raise CommandError(f"{entry.title} is not installed here. Run: rollyard install {options['simulator']}")
        arguments = [entry.adapter, "--config", config.model_dump_json(), "--host", options["host"]]
        command = [*installation.command(ENV_SERVER), *arguments, "--port", str(options["port"])]
        os.execve(command[0], command, listed_python_environment(protocol.KEY_VARIABLE))
