INSTRUCTIONS = {"conveyor": "pick the block off the moving belt"}
