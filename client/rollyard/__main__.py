"""The client's commands: `python -m rollyard COMMAND`. The server's `rollyard` has them too."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from rollyard.errors import RollyardError
from rollyard.utf8 import use_utf8

# Each module has `main(program, arguments)`, which returns the exit status.
COMMANDS = {
    "watch": ("rollyard.training.watch.command", "log a training from the folder that it writes"),
    "sync": ("rollyard.training.sync", "send what trainings logged while the dashboard was away"),
}


def main(arguments: Sequence[str], program: str = "python -m rollyard") -> int:
    listed = "\n".join(f"  {name:<8}{purpose}" for name, (_, purpose) in COMMANDS.items())
    parser = argparse.ArgumentParser(
        program,
        "%(prog)s COMMAND [options]",
        f"{listed}\n\nThey reach the dashboard at ROLLYARD_URL, with the API token in ROLLYARD_TOKEN.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, help=argparse.SUPPRESS)
    name = parser.parse_args(arguments[:1] or ["--help"]).command
    try:
        return import_module(COMMANDS[name][0]).main(f"{program} {name}", arguments[1:])
    except RollyardError as error:
        print(f"rollyard: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    use_utf8()
    sys.exit(main(sys.argv[1:]))
