"""What a suite declares (ops and bindings), and how suites are found and loaded."""
