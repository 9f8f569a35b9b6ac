"""Checkpoints that a client uploads."""

from ninja import Router

router = Router()
