"""Loads the templates that kinds of run and policy sources keep beside their code. See jobs.kind.template_of."""

import os
from collections.abc import Iterator

from django.template import Origin
from django.template.loaders import filesystem


class Loader(filesystem.Loader):
    def get_template_sources(self, template_name: str) -> Iterator[Origin]:
        if os.path.isabs(template_name):
            yield Origin(template_name, template_name, self)
        else:
            yield from super().get_template_sources(template_name)
