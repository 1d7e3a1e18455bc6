"""The JAX back end, behind `jax_mode()`. JAX is imported lazily, on first use."""
