"""The derivatives of `prod` and `cumprod`, written without division.

PyTensor divides the product by each factor, which is NaN or has a wrong derivative where a factor
is 0. These forms are polynomials in the factors, so their derivatives of every order are exact.
"""

from collections.abc import Sequence

import pytensor
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable


def multiply_others(x: TensorVariable, axes: Sequence[int] | None) -> TensorVariable:
    """Return, for each element of `x`, the product of the other elements along `axes`."""
    product = pt.ones_like(x)
    for axis in range(x.ndim) if axes is None else axes:
        succeeding = pt.flip(_multiply_preceding(pt.flip(x, axis), axis), axis)
        product = product * _multiply_preceding(x, axis) * succeeding
        x = x.prod(axis, keepdims=True)
    return product


def compute_cumprod_tangent(x: TensorVariable, dx: TensorVariable, axis: int) -> TensorVariable:
    """Return the tangent of y = cumprod(x), which is dy[i] = x[i]·dy[i − 1] + y[i − 1]·dx[i]."""
    return _solve_recurrence(x, _multiply_preceding(x, axis) * dx, axis)


def compute_cumprod_gradient(x: TensorVariable, g: TensorVariable, axis: int) -> TensorVariable:
    """Return the gradient of y = cumprod(x) for the cotangent `g`.

    It is y[i − 1]·r[i], where r[i] = x[i + 1]·r[i + 1] + g[i].
    """
    reversed_r = _solve_recurrence(_shift_right(pt.flip(x, axis), axis), pt.flip(g, axis), axis)
    return _multiply_preceding(x, axis) * pt.flip(reversed_r, axis)


def _multiply_preceding(x: TensorVariable, axis: int) -> TensorVariable:
    """Return the exclusive cumulative product along `axis`, which starts at 1."""
    return pt.cumprod(_shift_right(x, axis), axis)


def _shift_right(x: TensorVariable, axis: int) -> TensorVariable:
    """Return `x` moved by one index along `axis`, with 1 at index 0."""
    leading_slices = [slice(None)] * axis
    return pt.ones_like(x)[*leading_slices, 1:].set(x[*leading_slices, :-1])


def _solve_recurrence(a: TensorVariable, b: TensorVariable, axis: int) -> TensorVariable:
    """Return y, where y[i] = a[i]·y[i − 1] + b[i] along `axis` and y[−1] = 0."""
    a, b = (pt.moveaxis(v, axis, 0) for v in (a, b.astype(a.dtype)))
    # A leading row of zeros gives the scan one step even if the axis is empty.
    zeros = pt.zeros_like(a.sum(axis=0, keepdims=True))
    y = pytensor.scan(
        lambda a_i, b_i, previous: a_i * previous + b_i,
        sequences=[pt.concatenate([zeros, a]), pt.concatenate([zeros, b])],
        outputs_info=zeros[0],
        return_updates=False,
    )
    return pt.moveaxis(pt.specify_shape(y[1:], a.type.shape), 0, axis)
