"""Every op across a range of releases, put together from the comparisons of successive pairs."""
