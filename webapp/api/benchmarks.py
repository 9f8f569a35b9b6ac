"""Defining benchmarks, and serving an environment as one."""

from ninja import Router

router = Router()
