"""Faults: data-dependent errors, which compiled JAX code returns because it can't raise them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
lazy import jax
lazy import jax.numpy as jnp

type Array = np.ndarray | jax.Array
type ErrorFactory = Callable[[int], Exception]

NO_FAULT = np.iinfo("int64").min


@dataclass(frozen=True)
class Faults:
    """The results of a sequence of checks, as a JAX pytree.

    Check `k` failed if `codes[k]` is not `NO_FAULT`. Its error is `factories[k](codes[k])`.
    """

    codes: Array
    factories: tuple[ErrorFactory, ...] = field(metadata={"static": True})

    def select_first_row(self) -> Faults:
        """Reduce codes with a leading axis of loop iterations to the first row with a fault."""
        row = jnp.argmax((self.codes != NO_FAULT).any(axis=1))
        return Faults(self.codes[row], self.factories)

    def raise_first(self) -> None:
        """Raise the error of the first failed check. With no checks, don't wait for the device."""
        if not self.factories:
            return
        for code, create_error in zip(np.asarray(self.codes).tolist(), self.factories, strict=True):
            if code != NO_FAULT:
                raise create_error(code)


def concatenate_faults(parts: Sequence[Faults]) -> Faults:
    """Join the checks of `parts`, in order."""
    codes = jnp.concatenate([np.empty(0, "int64"), *(part.codes for part in parts)])
    return Faults(codes, tuple(factory for part in parts for factory in part.factories))
