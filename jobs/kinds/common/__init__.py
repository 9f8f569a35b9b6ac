"""What several kinds of run share: rolling out, training, and using recipes."""
