"""The built-in kinds of run. Each has a folder with its spec, its executor and its templates."""
