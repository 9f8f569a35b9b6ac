"""The `rollyard` command."""

import gc
import os
import re
import sys
from itertools import takewhile

import django
from django.core.exceptions import ImproperlyConfigured
from django.core.management import execute_from_command_line
from django.db import DatabaseError

from episodes.registry import UnknownName
from jobs.errors import BadParameters, Refused, RunFailed, StorageLost
from jobs.storage import disk
from rollyard import __main__ as client
from rollyard import invisible
from rollyard.utf8 import use_utf8

_USAGE = """usage: rollyard COMMAND [options]        (rollyard COMMAND --help says more)

  up                start web, broker and workers here
  web               start the web process alone
  worker            start a worker
  slurm             submit workers to a Slurm cluster while work waits
  drain             let a worker finish, and take no more
  allow             add a path, host or model to the members' allowlist
  tidy              set aside stored files that no record refers to
  move_database     move the records from SQLite to a local disk or to PostgreSQL
  launch            start a run
  retry             take a run up where it stopped
  define_benchmark  make a benchmark from a simulator's tasks
  pull              copy checkpoints and benchmarks from a dashboard into this home
  push              send this home's finished evaluations to a dashboard
  link              print a sign-in link
  token             print an API token
  serve_policy      serve a checkpoint
  serve_features    serve a vision-language model's hidden state
  install           install a simulator on this host
  serve_sim         serve a simulator
  doctor            check this installation
  watch             log a training from the folder that it writes
  sync              send what trainings logged while the dashboard was away

Django's own commands work too, such as changepassword and shell."""

# These look at or change the schema themselves, must be able to report that the database is unreachable,
# or prepare the home in their own way.
_WITHOUT_PREPARATION = {"doctor", "help", "makemigrations", "migrate", "showmigrations", "sqlmigrate", "tidy"}
_WITHOUT_PREPARATION |= {"pull", "push"}
# Between two arguments, or within the name of a command or an option. A shell splits only at plain spaces.
_JOINED = re.compile(
    rf"[{invisible.SPACES}](--[a-z]|[a-z_.]+=)|^[{invisible.INVISIBLE}]*--[\w-]*[{invisible.INVISIBLE}]"
    rf"|^[{invisible.INVISIBLE}]+(-|$)"
)


def main() -> None:
    use_utf8()
    _refuse_joined(sys.argv[1:])
    if len(sys.argv) < 2 or sys.argv[1] in ("-h", "--help"):
        print(_USAGE)
        return
    if sys.argv[1] in client.COMMANDS:  # they reach a dashboard over HTTP, and need no home
        sys.exit(client.main(sys.argv[1:], "rollyard"))
    os.environ["DJANGO_SETTINGS_MODULE"] = "webapp.settings"
    try:
        _run()
    except (BadParameters, UnknownName) as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except (Refused, RunFailed, StorageLost) as error:
        raise SystemExit(str(error)) from error


def _refuse_joined(arguments: list[str]) -> None:
    for place, argument in enumerate(takewhile(lambda each: each != "--", arguments)):  # the rest is another program's
        found = _JOINED.search(argument)
        if character := invisible.first_in(argument if place == 0 else found[0] if found else ""):
            print(f"{argument!r} has {character}. Type it again, with plain spaces between arguments.", file=sys.stderr)
            sys.exit(2)


def _run() -> None:
    try:
        gc.disable()  # imports make little garbage, and searching for it takes a fifth of their time
        django.setup()
        gc.freeze()
        gc.enable()
        disk.make_room()  # or SQLite cannot even be opened on a full disk
        from jobs.site.home import prepare  # models can be imported only after setup
        from jobs.storage import location

        if sys.argv[1] == "migrate":
            location.require_usable()
        elif sys.argv[1] not in _WITHOUT_PREPARATION:
            prepare()
            if sys.argv[1] != "move_database" and (warning := location.warning()):
                print(warning, file=sys.stderr)
    except OSError as error:
        raise SystemExit(
            f"Cannot use the home folder: {error}\nSet ROLLYARD_HOME to a folder that you can write."
        ) from error
    except (DatabaseError, ImproperlyConfigured) as error:
        if str(error).startswith("ROLLYARD_"):
            raise SystemExit(str(error)) from error
        advice = "Correct or unset DATABASE_URL."
        if not os.environ.get("DATABASE_URL"):
            advice = "It is rollyard.sqlite3 in ROLLYARD_HOME, unless database.json there names another."
        raise SystemExit(f"Cannot open the database: {str(error).strip()}\n{advice}") from error
    execute_from_command_line(["rollyard", *sys.argv[1:]])


if __name__ == "__main__":
    main()
