"""Each check turns two targets into findings."""
