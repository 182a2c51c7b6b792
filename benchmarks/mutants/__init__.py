"""The detection score: faults planted in copies of real code, and how many a comparison reports."""
