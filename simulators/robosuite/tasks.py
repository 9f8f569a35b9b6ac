INSTRUCTIONS = {"Lift": "lift the cube", "PickPlaceCan": "put the can into its bin"}
STEP_LIMIT = 1000  # robosuite's own
CAMERAS = {"exterior": "agentview", "wrist": "robot0_eye_in_hand"}  # our name → robosuite's
