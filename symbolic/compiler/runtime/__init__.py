"""Execution of a compiled function: its segments and their plans, and the fallback nodes."""
