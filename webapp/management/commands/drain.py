import time
from typing import Any

from django.core.management import BaseCommand, CommandParser

from episodes.registry import UnknownName
from jobs.models import Worker


class Command(BaseCommand):
    help = "Makes a worker finish the items that it holds, and take no more."
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("worker", help="its name, as on the Workers page")
        parser.add_argument("--wait", action="store_true", help="wait until it is idle")
        parser.add_argument("--undo", action="store_true", help="let it take work again")

    def handle(self, *args: Any, **options: Any) -> None:
        if not Worker.objects.filter(name=options["worker"]).update(draining=not options["undo"]):
            known = Worker.objects.values_list("name", flat=True)
            raise UnknownName("worker", options["worker"], known)
        while options["wait"] and any(each.run_ids for each in Worker.online().filter(name=options["worker"])):
            time.sleep(0.5)
