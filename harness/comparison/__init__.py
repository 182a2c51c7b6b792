"""One comparison is a frozen `plan` and the stages that `run` takes it through. `series` makes several."""
