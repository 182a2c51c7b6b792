"""What both the command line and the engine must know, without the one importing the other."""

CHECKS = ("source", "api", "numerics", "performance")
