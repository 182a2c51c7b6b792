"""Which change did it: the hunk, the release or the commit, and a script that shows it."""
