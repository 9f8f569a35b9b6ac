"""Imports only what an env server has, and names the virtualenv that it runs in."""

import sys

from rollyard.env.base import Simulator


class Bare(Simulator):
    reset = step = observe = None

    def __init__(self, config):
        pass

    def tasks(self, spec):
        return [{"name": sys.prefix}]
