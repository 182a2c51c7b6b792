"""Values and memory: `plan` lists an op's input classes, `search` visits them, `trial` runs one case on
both releases, `reference` and `judge` say who is right, and `status` compares the two."""
