"""Policy sources, which turn a policy's name into something that acts, and the servers that a run starts."""
