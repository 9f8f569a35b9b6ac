"""Copies a run's metrics to Weights & Biases. The database has them anyway, so trouble here only warns."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from django.conf import settings

from jobs.models import Run

logger = logging.getLogger(__name__)


class WandbMirror:
    """Does nothing without a project. The account, and WANDB_MODE, come from the worker's environment."""

    def __init__(self, run: Run, project: str | None, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._mirror: Any = None
        if project is None:
            return
        with self._warning_on_failure():
            import wandb  # optional, and slow to import

            entity, _, name = project.rpartition("/")
            self._mirror = wandb.init(
                entity=entity or None,
                project=name,
                name=run.params["name"],
                # The same for every attempt, so that a resumed training goes on in one curve.
                id=hashlib.sha256(f"{run.pk} {run.created_at}".encode()).hexdigest()[:16],
                resume="allow",
                config=run.params,
                dir=settings.ROLLYARD_HOME,
                settings=wandb.Settings(
                    console="off", silent=True, disable_git=True, x_disable_stats=True, x_disable_meta=True
                ),
            )

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._mirror is not None:
            with self._warning_on_failure():
                self._mirror.log(dict(metrics), step=step)

    def close(self) -> None:
        if self._mirror is not None:
            with self._warning_on_failure():
                self._mirror.finish()

    @contextmanager
    def _warning_on_failure(self) -> Iterator[None]:
        try:
            yield
        except ModuleNotFoundError:
            self._warn("Metrics are not mirrored to W&B, because the worker lacks it. Run: pip install wandb")
        except Exception as error:  # W&B's errors have no common base
            logger.exception("W&B failed")
            self._mirror = None
            self._warn(f"Metrics are not mirrored to W&B: {error}")
