"""What both the command line and the engine must know, without the one importing the other."""

CHECKS = ("source", "api", "numerics", "performance")
STEPS = 1200
"""Of a script's optimizer, by default. That is past the usual warm-ups, of up to 1,000 steps."""
BUILD_LIMIT = 600.0
"""The seconds that compiling one extension may take, unless the user says otherwise."""
