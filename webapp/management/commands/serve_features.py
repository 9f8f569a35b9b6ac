from typing import Any

from django.core.management import BaseCommand, CommandError, CommandParser

from jobs.errors import BadParameters
from jobs.kinds.train.controller_spec import FeatureParams
from jobs.models import Checkpoint
from jobs.params import validate
from jobs.serving.controller import Controller
from jobs.serving.source import source_of
from policies.base import PolicyUnusable
from policies.controller import server
from policies.controller.features import KEY_VARIABLE
from webapp.management.arguments import add_address, key_for, slot_count

_SETTINGS = [name for name in FeatureParams.model_fields if name != "vlm"]


class Command(BaseCommand):
    help = f"Serves a vision-language model's hidden state. With {KEY_VARIABLE} set, clients need that key."
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("model", help="a controller's checkpoint, or a Hugging Face model by name or folder")
        add_address(parser, 8100, KEY_VARIABLE)
        parser.add_argument("--batch", type=slot_count, default=server.USUAL_BATCH, help="the largest batch of frames")
        for name in _SETTINGS:
            parser.add_argument(
                f"--{name.replace('_', '-')}", help=str(FeatureParams.model_fields[name].description).replace("%", "%%")
            )

    def handle(self, *args: Any, **options: Any) -> None:
        given = {name: options[name] for name in _SETTINGS if options[name] is not None}
        checkpoint = Checkpoint.objects.filter(name=options["model"]).first()
        try:
            if checkpoint is None:
                spec, adapter = validate(FeatureParams, {"vlm": options["model"], **given}).spec(), None
            elif not isinstance(source := source_of(checkpoint), Controller) or given:
                raise BadParameters({"model": "A checkpoint must be a controller, and brings its own settings."})
            else:
                spec, adapter = (features := source.features(None)).spec, features.adapter
            key = key_for(options["host"], KEY_VARIABLE)
            server.serve(
                spec, adapter, host=options["host"], port=options["port"], api_key=key, batch_size=options["batch"]
            )
        except PolicyUnusable as error:
            raise CommandError(str(error), returncode=2) from error
        except OSError as error:
            raise CommandError(f"Cannot listen on {options['host']}:{options['port']}: {error}") from error
