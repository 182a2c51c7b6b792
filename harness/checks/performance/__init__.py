"""Speed and work: `sampling` measures, `statistics` decides, and `findings` puts it into words."""
