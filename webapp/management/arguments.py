"""Command-line pieces that several commands share."""

import argparse
import codecs
import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from django.core.management.base import BaseCommand, CommandParser, DjangoHelpFormatter

from episodes.loading.loader import default_threads
from jobs.errors import BadParameters
from rollyard import invisible, lfs
from rollyard.api_keys import is_loopback
from rollyard.policy.websocket_server import LOOPBACK
from webapp.management import typed_yaml


class VerbatimHelp(DjangoHelpFormatter, argparse.RawDescriptionHelpFormatter):
    pass


class KeyValueCommand(BaseCommand):
    """Takes a subject, and then parameters from a file and as KEY=VALUE."""

    requires_system_checks = ()
    subject: str

    def keys_help(self) -> str:
        raise NotImplementedError

    def create_parser(self, prog_name: str, subcommand: str, **kwargs: Any) -> CommandParser:
        parser = super().create_parser(prog_name, subcommand, epilog=self.keys_help(), formatter_class=VerbatimHelp)
        parser.parse_args = parser.parse_intermixed_args  # type: ignore[method-assign]  # flags may precede KEY=VALUE
        parser.add_argument(self.subject, type=invisible.stripped)
        parser.add_argument("settings_given", nargs="*", metavar="KEY=VALUE", help="these override the file")
        parser.add_argument("--file", type=Path, help="parameters as a JSON, TOML or YAML map")
        return parser


def port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"a port is a whole number from 0 to 65535, not '{text}'")
    return int(text)


def slot_count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 256:
        raise argparse.ArgumentTypeError(f"give a whole number from 1 to 256, not '{text}'")
    return int(text)


def seconds(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 10**6:
        raise argparse.ArgumentTypeError(f"give a whole number of seconds from 1 to 1000000, not '{text}'")
    return int(text)


def add_address(parser: argparse.ArgumentParser, usual_port: int, variable: str) -> None:
    parser.add_argument("--port", type=port, default=usual_port, help="0 picks a free port")
    parser.add_argument("--host", default=LOOPBACK, help=f"any host but loopback needs {variable}")


def add_slots(parser: argparse.ArgumentParser) -> None:
    usual = min(max(default_threads(), 2), 8)  # at least two, so that an evaluation can run beside a training
    parser.add_argument("--slots", type=slot_count, default=usual, help="how many runs to work on at once")


def worker_name(text: str) -> str:
    if not re.fullmatch(r"[\w.:-]{1,100}", text, re.ASCII):
        raise argparse.ArgumentTypeError("use up to 100 letters, digits, dots, colons and dashes")
    return text


def key_for(host: str, variable: str) -> str | None:
    """The key in this environment variable. A server may go without one only on loopback."""
    if not (key := os.environ.get(variable)) and not is_loopback(host):
        raise BadParameters({"host": f"Other machines could reach {host or 'every address'}, so set {variable} first."})
    return key or None


def read_pairs(pairs: list[str]) -> dict[str, str]:
    """Values stay text; each field's own type reads them."""
    values = {}
    for pair in pairs:
        key, separator, value = map(invisible.stripped, pair.partition("="))
        if not separator or key in values:
            with naming_invisible({}):
                raise BadParameters({key: "It is given twice." if separator else "Write each parameter as KEY=VALUE."})
        values[key] = value
    return values


def read_params(path: Path) -> dict[str, Any]:
    """A map of parameters: TOML or YAML by the file's ending, else JSON."""
    try:
        raw = path.read_bytes()
        if problem := lfs.contents_problem(raw, path.name):
            raise ValueError(problem)
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        if path.suffix.lower() == ".toml":
            values = tomllib.loads(invisible.plain_outside_quotes(text))
        elif path.suffix.lower() in (".yaml", ".yml"):
            values = typed_yaml.load(text)
        else:
            values = json.loads(invisible.plain_outside_quotes(text), object_pairs_hook=typed_yaml.without_repeats)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise BadParameters({"file": f"Cannot read {path}: {error}"}) from error
    if not isinstance(values, dict):
        raise BadParameters({"file": f"{path} must hold a map from parameter names to values."})
    return values


@contextmanager
def naming_invisible(values: Mapping[str, Any]) -> Iterator[None]:
    """Adds to the error about a parameter what its author cannot see in it."""
    try:
        yield
    except BadParameters as error:
        errors = dict(error.errors)
        for name in errors:
            if character := invisible.first_in(name + json.dumps(values.get(name), ensure_ascii=False, default=str)):
                errors[name] += f" As given, it has {character}."
        raise BadParameters(errors) from error
