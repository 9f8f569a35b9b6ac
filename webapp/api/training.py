"""Training runs that a client logs."""

from ninja import Router

router = Router()
