"""The data that the whole engine shares: `states`, a `finding`, and the `report`.

`report.json` and its JSON Schema are both derived from these classes.
"""
