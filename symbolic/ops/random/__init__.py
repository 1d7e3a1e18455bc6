"""Random number generators for graphs."""
