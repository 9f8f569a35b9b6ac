INSTRUCTIONS = {"Lift": "lift the cube", "PickPlaceCan": "put the can into its bin"}
HORIZON = 1000  # robosuite's own
