"""The experiments, their data and results, and the `descent` command."""
