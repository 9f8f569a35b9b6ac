"""The real Meta-World, with one of the mistakes that people make when they wire up a simulator."""

from simulators.metaworld.adapter import MetaWorld


class Faulty(MetaWorld):
    def __init__(self, config):
        super().__init__(config)
        self.fault = config["fault"]

    def observe(self, cameras):
        seen = super().observe(cameras)
        if self.fault == "scaled":
            return seen | {"state": seen["state"] * 100}
        return seen | {name: seen[name][::-1] if self.fault == "flip" else seen[name][..., ::-1] for name in cameras}
