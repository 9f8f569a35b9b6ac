"""`latents`: projects a policy's latents to two dimensions."""
