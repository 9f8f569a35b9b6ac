"""`evaluate`: measures a policy in Rollyard's simulators or an external evaluator, or imports past results."""
