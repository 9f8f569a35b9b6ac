"""Evaluations of a policy that runs in the client's process."""

from ninja import Router

router = Router()
