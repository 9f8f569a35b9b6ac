"""The checks behind `rollyard doctor`. Each returns what it found, or raises with the way to mend it."""

import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import DatabaseError, connection
from kombu import Connection

from jobs.errors import Refused, StorageLost, Unhealthy
from jobs.kind import run_kinds
from jobs.models import Worker
from jobs.processes.interpreter import listed_python_environment
from jobs.processes.process import ProcessFailed, output_of
from jobs.queue.broker import SQLITE_SCHEME, broker_url
from jobs.recipes import commands, config
from jobs.serving.source import policy_sources
from jobs.site import gpu_checks
from jobs.site.home import prepare
from jobs.site.services import redis_program
from jobs.storage import location
from jobs.storage.ownership import require_own_storage
from policies.registry import backends
from simulators.perturbations.registry import factors
from simulators.registry import simulators

_MIN_FREE_BYTES = 2**30


def check_broker() -> str:
    url = broker_url()
    if url.startswith(SQLITE_SCHEME):
        program = redis_program()
        return f"`rollyard up` starts {program}" if program else "SQLite; install redis-server for quicker pick-ups"
    shown = url.rpartition("@")[2]  # without the password
    try:
        with Connection(url, connect_timeout=3) as broker:
            broker.ensure_connection(max_retries=0)
    except Exception as error:  # each transport has errors of its own
        raise Unhealthy(f"Cannot reach {shown}: {error}\nStart it, or correct or unset CELERY_BROKER_URL.") from error
    return f"{shown} answers"


def check_database() -> str:
    try:
        prepare()
        if warning := location.warning():
            raise Unhealthy(warning)
        return f"{connection.display_name}, up to date; workers online: {Worker.online().count()}"
    except (DatabaseError, ImproperlyConfigured, Refused, StorageLost) as error:
        raise Unhealthy(f"{error}\nCorrect or unset DATABASE_URL, and check that ROLLYARD_HOME is writable.") from error


def check_storage() -> str:
    root = Path(settings.MEDIA_ROOT)
    try:
        location.require_usable()
        require_own_storage()
        root.mkdir(exist_ok=True)
        with tempfile.TemporaryFile(dir=root) as probe:
            probe.write(b"probe")
    except OSError as error:
        raise Unhealthy(f"Cannot write to {root}: {error}\nMend its permissions, or move ROLLYARD_HOME.") from error
    except (Refused, StorageLost, DatabaseError) as error:
        raise Unhealthy(f"{error}\nCheck ROLLYARD_STORAGE, and for a bucket the AWS_* variables.") from error
    free = shutil.disk_usage(root).free
    if free < _MIN_FREE_BYTES:
        raise Unhealthy(f"{root} has only {free / 2**20:.0f} MB free.\nDelete old runs, or move ROLLYARD_HOME.")
    return f"{settings.STORAGE_URL or root}, {free / 2**30:.0f} GB free here"


def check_plugins() -> str:
    found, broken = [], []
    for registry in (simulators, backends, run_kinds, policy_sources, factors):
        loaded, errors = registry.load_all()
        found.append(f"{registry.what}: {', '.join(loaded)}")
        broken += [f"The {registry.what} '{name}' does not load: {error}" for name, error in errors.items()]
    for name, entry in backends.loaded().items():
        if name not in backends.built_in and (error := _import_error(entry.loader, entry.trainer)):
            broken.append(f"The {backends.what} '{name}' does not load: {error}")
    if broken:
        raise Unhealthy("\n".join([*broken, "Reinstall or uninstall the package that provides it."]))
    return "; ".join(found)


def check_recipes() -> str:
    loaded = config.load()
    absent = filter(None, map(commands.host_problem, loaded.recipes.values()))
    if problems := [*loaded.errors.values(), *absent]:
        raise Unhealthy("\n".join(problems))
    return ", ".join(loaded.recipes) or f"none; docs/recipes.md says how to add them to {config.path()}"


def _import_error(*references: str) -> str | None:
    """Imports them in a process of its own, since they bring whole frameworks."""
    script = "import pkgutil, sys; [pkgutil.resolve_name(each) for each in sys.argv[1:]]"
    try:
        output_of([sys.executable, "-c", script, *references], listed_python_environment())
    except ProcessFailed as error:
        return str(error).rpartition("\n")[2]
    return None


CHECKS: dict[str, Callable[[], str]] = {
    "rendering": gpu_checks.check_rendering,
    "GPU": gpu_checks.check_computing,
    "broker": check_broker,
    "database": check_database,
    "storage": check_storage,
    "plug-ins": check_plugins,
    "recipes": check_recipes,
}
