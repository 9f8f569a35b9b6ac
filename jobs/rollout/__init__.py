"""The episode loop, the relay for external evaluators, and replaying a recording. None of it imports Django."""
