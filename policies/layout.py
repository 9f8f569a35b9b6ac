"""How a training is laid over hosts and devices. Only arithmetic, so that a launch can check it too."""

from dataclasses import dataclass

ALL_DEVICES = 0


@dataclass(frozen=True)
class Layout:
    hosts: int
    devices_per_host: int
    fsdp_devices: int  # how many devices share one copy of the weights and the optimiser, or ALL_DEVICES
    batch_size: int  # over all hosts and all accumulated passes
    accumulate: int = 1

    @property
    def devices(self) -> int:
        return self.hosts * self.devices_per_host

    @property
    def group(self) -> int:
        return self.fsdp_devices or self.devices

    @property
    def mode(self) -> str:
        if self.group == 1:
            return "data-parallel"
        if self.group == self.devices:
            return "pure FSDP"
        return "intra-host FSDP" if self.group <= self.devices_per_host else "cross-host FSDP"

    def group_problem(self) -> str | None:
        """A group is an equal part of one host, or is made of whole hosts."""
        each = self.devices_per_host
        valid = [size for size in range(1, each + 1) if each % size == 0]
        valid += [each * hosts for hosts in range(2, self.hosts + 1) if self.hosts % hosts == 0]
        if self.group in valid:
            return None
        nearest = min(valid, key=lambda size: abs(size - self.group))
        return (
            f"FSDP groups of {self.group} do not fit {_counted(self.hosts, 'host')} of {_counted(each, 'device')}: a "
            f"group is an equal part of one host, or is made of whole hosts. "
            f"The nearest valid is fsdp_devices={nearest}."
        )

    def batch_problem(self) -> str | None:
        """Every device takes an equal part of every pass, in all modes."""
        unit = self.devices * self.accumulate
        if self.batch_size % unit == 0:
            return None
        nearest = max(1, (2 * self.batch_size + unit) // (2 * unit)) * unit
        parts = [_counted(self.hosts, "host")]
        if self.devices_per_host > 1:
            parts.append(f"{self.devices_per_host} devices")
        if self.accumulate > 1:
            parts.append(f"{self.accumulate} accumulated passes")
        return (
            f"A batch of {self.batch_size} does not split evenly over {' × '.join(parts)}. "
            f"The nearest valid is batch_size={nearest}."
        )


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"
