"""What a run requires of a worker, and so what a worker can have."""

from typing import Any, NamedTuple

from django.db import models


class Requirement(NamedTuple):
    category: str  # such as package, simulator or recipe. A plug-in may have its own
    name: str = ""

    def __str__(self) -> str:
        if self.category == "package":
            return self.name
        return f"the {self.category} {self.name}" if self.name else f"a {self.category}"


RENDERER, TORCH = Requirement("renderer"), Requirement("package", "torch")


class RequirementsField(models.JSONField):
    def from_db_value(self, *arguments: Any) -> list[Requirement]:
        return [Requirement(*each) for each in super().from_db_value(*arguments)]
