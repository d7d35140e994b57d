"""The optimisations. Each changes a loop in place, and returns a line for each thing it did."""
