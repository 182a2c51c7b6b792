"""What every part of the engine may use: errors, the reading and writing of files, progress, and defaults."""
