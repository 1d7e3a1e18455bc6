"""The experiments behind `descent claims`, with one module for each.

An experiment's module has its measurement, its figures and its claims, in that order, and ends with
`EXPERIMENT`, which registry.py lists. The measurement's cache key covers `run_measurement` and
what it uses. That must not include another experiment's module, or rewording a claim there would
invalidate stored results.
"""
