"""The parity chain experiment: its settings, compiled model, runs and stored table."""
