"""`harness init`: finds the project, tries its tests and its functions, and writes down what works."""
