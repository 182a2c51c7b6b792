"""How long the commands take, each against its goal."""
