INSTRUCTIONS = {"Lift": "lift the cube", "PickPlaceCan": "put the can into its bin"}
STEP_LIMIT = 1000  # robosuite's own
