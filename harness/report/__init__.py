"""The report: its data model, its file, and one renderer for each format. Imports no torch."""
