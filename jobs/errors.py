"""The errors that cross the layers of `jobs`."""

import errno
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


class BadParameters(ValueError):
    """Nothing was queued. `errors` maps each field to what is wrong with it."""

    def __init__(self, errors: dict[str, str]) -> None:
        super().__init__("\n".join(f"{field}: {message}" for field, message in errors.items()))
        self.errors = errors


@contextmanager
def within(section: str) -> Iterator[None]:
    """Names the fields of any BadParameters as `section.field`."""
    try:
        yield
    except BadParameters as error:
        raise BadParameters({f"{section}.{name}": message for name, message in error.errors.items()}) from error


@contextmanager
def renaming(fields: Mapping[str, str]) -> Iterator[None]:
    """Reports BadParameters under the caller's own names for these fields."""
    try:
        yield
    except BadParameters as error:
        raise BadParameters({fields.get(name, name): message for name, message in error.errors.items()}) from error


@contextmanager
def blaming(field: str, error_type: type[Exception]) -> Iterator[None]:
    """Turns an error of this type into BadParameters for `field`."""
    try:
        yield
    except error_type as error:
        raise BadParameters({field: str(error)}) from error


class Refused(RuntimeError):
    """The request makes no sense for the record as it is now. Nothing changed."""


class RunFailed(RuntimeError):
    """The run cannot succeed, for a reason that its owner can act on. It is not tried again."""

    def __init__(self, message: str, result: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.result = result


class StorageLost(RuntimeError):
    """A request to the bucket failed. Another attempt may work."""


class Unhealthy(RuntimeError):
    """A check of `rollyard doctor` has failed. The message says how to mend it."""


class WorkerFault(RuntimeError):
    """This worker or GPU cannot do the work. That says nothing against the policy, and another may be able to."""


class ClaimLost(RuntimeError):
    """The work item is no longer ours: the run was stopped, or another worker took over."""


def is_disk_full(error: BaseException | None) -> bool:
    """Also looks at the error's causes, because libraries wrap a full disk in errors of their own."""
    if error is None:
        return False
    full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or os.strerror(errno.ENOSPC) in str(error)
    return full or is_disk_full(error.__cause__)
