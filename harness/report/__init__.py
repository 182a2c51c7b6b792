"""The report's file, and one renderer for each format. Imports no torch."""
