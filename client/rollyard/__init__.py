"""The part of Rollyard that runs in other people's Python. It imports no Django, JAX, torch or MuJoCo."""
