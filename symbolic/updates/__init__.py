"""Infrastructure of update rules: validation, state variables, precision and parameter vectors."""
