"""What the client raises."""


class RollyardError(RuntimeError):
    """Its message names the cause. `status` is that of the dashboard's HTTP reply, if there was one."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Unreachable(RollyardError):
    """The dashboard did not answer, or could not do the work just now. The same request may succeed later."""


class RunFailed(RollyardError):
    """A run that was waited for failed or was cancelled."""


class DeviceUnavailable(RollyardError):
    """The worker gave this process a GPU, but JAX or torch would compute on the CPU."""
