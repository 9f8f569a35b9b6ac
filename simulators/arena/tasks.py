CONVEYOR, WAYPOINTS = "conveyor", "waypoints"
INSTRUCTIONS = {CONVEYOR: "pick the block off the moving belt", WAYPOINTS: "visit the named objects in order"}
