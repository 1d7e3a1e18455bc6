"""Record the training costs of a script, under its own update rule or under other methods."""
