"""Lowerings of the Ops whose JAX conversion in PyTensor is missing or inadequate.

An inadequate conversion omits a check, or turns static values into tracers.
"""

from symbolic.compiler.jax.lowerings import arithmetic, control_flow, indexing, random, shapes

__all__ = ["arithmetic", "control_flow", "indexing", "random", "shapes"]
