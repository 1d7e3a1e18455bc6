"""The cost graphs that are trained, with their batches."""
