import json
from typing import Any

from django.core.management import CommandError

from jobs.catalog.own_code import own_code
from jobs.errors import BadParameters
from jobs.kind import run_kinds
from jobs.launch import launching
from webapp.management.arguments import KeyValueCommand, naming_invisible, read_pairs, read_params
from webapp.management.following import FollowingCommand


class Command(KeyValueCommand, FollowingCommand):
    help = "Starts a run and prints it as JSON. Exits with 0 unless it failed (1) or the parameters are bad (2)."
    subject = "kind"

    def keys_help(self) -> str:
        return _kinds_help()

    def handle(self, *args: Any, **options: Any) -> None:
        try:
            values = (read_params(options["file"]) if options["file"] else {}) | read_pairs(options["settings_given"])
            client = None if options["inline"] else own_code()  # an inline run records this command as Rollyard's
            with naming_invisible(values):
                run = launching.launch(options["kind"], values, inline=options["inline"], provenance=client)
        except BadParameters as error:
            raise CommandError(str(error), returncode=2) from error
        together = list(run.group.runs.order_by("pk")) if run.group else [run]
        self.follow(run, together, wait=options["wait"], inline=options["inline"])


def _kinds_help() -> str:
    lines = []
    for name, kind in run_kinds.loaded().items():
        lines.append(f"\n{name}: {kind.description}")
        for key, field in kind.params.model_fields.items():
            default = "required" if field.is_required() else json.dumps(field.default)
            lines.append(f"  {key:<20} {default:<11} {field.title}. {field.description or ''}")
    lines.append("\nEvery kind also takes priority=low|normal|high, gpus=N, gpu_memory=GB, tags=A,B and notes=TEXT.")
    lines.append("With recipe=NAME, train, register and evaluate take that recipe's parameters: see docs/recipes.md.")
    lines.append("With preset=NAME, evaluate follows a published evaluation: see docs/published.md.")
    return "\n".join(lines).replace("%", "%%")
