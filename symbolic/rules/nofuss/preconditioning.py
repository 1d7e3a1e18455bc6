"""The two preconditioners of NoFuss: a scale for each row, and whitening of rows and columns.

Both treat a parameter as a matrix with one row for each input. The row scales let the input
features have any units. The whitening uses only matrix products.
"""

import math
from typing import NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.tensor import TensorVariable

from symbolic.graph.variables import Updates
from symbolic.updates.state import format_state_name

INITIAL_RMS_OFFSET = 1e-3  # added to the initial RMS of each row, so that zero weights can grow
MIN_RMS = 1e-12
MAX_BLOCK_SIZE = 128  # the number of rows or columns that can be whitened jointly
MAX_WHITENED_ROWS = 1024  # a taller matrix, such as an embedding table, is not whitened


class RowScales(NamedTuple):
    units: list[SharedVariable]  # for each parameter, the scale of each row
    initial_factor: TensorVariable  # multiplies every unit, and is 1 after the first step
    updates: Updates


class WhitenedMatrix(NamedTuple):
    matrix: TensorVariable
    gain: TensorVariable | float  # the factor that restores the norm before whitening
    updates: Updates


def reshape_to_matrix[Array: (np.ndarray, TensorVariable)](array: Array) -> Array:
    """Return `array` with a row for each input. A vector, or each filter, becomes a column."""
    if array.ndim == 2:
        return array
    if array.ndim < 2:
        return array.reshape((-1, 1))
    return array.reshape((array.shape[0], -1)).T


def reshape_from_matrix(matrix: TensorVariable, p: SharedVariable) -> TensorVariable:
    """Invert `reshape_to_matrix`, for an array with the shape of `p`."""
    if p.ndim == 2:
        return matrix
    return (matrix.T if p.ndim > 2 else matrix).reshape(p.get_value(borrow=True).shape)


def get_smallest_normal(p: SharedVariable) -> np.floating:
    """Return the smallest normal number in the dtype of `p`, to keep a divisor positive."""
    return np.finfo(p.dtype).tiny


def build_row_scales(
    params: list[SharedVariable],
    zs: list[TensorVariable],
    mean_squares: list[TensorVariable],
    t: SharedVariable,
) -> RowScales:
    """Return the step scale `unit` of each row of each parameter, and the updates that adapt it.

    `unit` is the median of three estimates: the RMS of all weights; w, the RMS of the row; and κ/G,
    where G is the maximum RMS of the row's gradient so far and κ is the mean of w·G. A row's scale
    therefore differs from the global one only if its weights and its gradient agree that it should.

    No initial value is copied from `params`, which the caller may assign later. At t = 0 the units
    are 1, and `initial_factor` is the RMS of all weights.

    Args:
        params: The shared variables to update.
        zs: The iterate z of each parameter, from which w is measured.
        mean_squares: The moving average of each parameter's squared gradient.
        t: The step counter.
    """
    element_count = sum(p.get_value(borrow=True).size for p in params)
    is_first_step = pt.eq(t, 0)

    updates = []
    row_statistics = []
    z_mean_square = 0
    for p, z, mean_square in zip(params, zs, mean_squares, strict=True):
        w, G = _create_row_state(p, "w", 0), _create_row_state(p, "G", 0)
        z_rms = _compute_row_rms(z**2)
        w_previous = pt.switch(is_first_step, z_rms + INITIAL_RMS_OFFSET, w)
        w_ = w_previous + 0.3 * (z_rms + MIN_RMS - w_previous)
        G_ = pt.maximum(G, _compute_row_rms(mean_square))
        updates += [(w, w_), (G, G_)]
        row_weight = reshape_to_matrix(p.get_value(borrow=True)).shape[1] / element_count
        row_statistics.append((w_, G_, row_weight))
        z_mean_square += (z_rms**2).sum() * row_weight
    initial_factor = pt.switch(is_first_step, pt.sqrt(z_mean_square) + INITIAL_RMS_OFFSET, 1)
    global_rms = pt.sqrt(sum((w**2).sum() * row_weight for w, _, row_weight in row_statistics))
    kappa = sum((w * G).sum() * row_weight for w, G, row_weight in row_statistics)

    units = []
    for p, (w, G, _) in zip(params, row_statistics, strict=True):
        low, high = pt.minimum(global_rms, w), pt.maximum(global_rms, w)
        # This is min(κ/G, high), in a form that allows G = 0.
        bounded_ratio = high * (kappa / pt.maximum(G * high, kappa + get_smallest_normal(p)))
        unit = _create_row_state(p, "unit", 1)
        units.append(unit)
        updates.append((unit, pt.maximum(low, bounded_ratio)))
    return RowScales(units, initial_factor, updates)


def _create_row_state(p: SharedVariable, name: str, fill: float) -> SharedVariable:
    row_count = len(reshape_to_matrix(p.get_value(borrow=True)))
    return pytensor.shared(np.full(row_count, fill, p.dtype), name=format_state_name(name, p))


def _compute_row_rms(squares: TensorVariable) -> TensorVariable:
    return pt.sqrt(reshape_to_matrix(squares).mean(axis=1))


def whiten_matrix(D: TensorVariable, noise: TensorVariable, p: SharedVariable) -> WhitenedMatrix:
    """Return P·D·Q, where the state P and Q of parameter `p` adapt to whiten the `noise` in `D`.

    If they adapted to D itself, they would shrink a persistent gradient, and a noise-free run would
    stall. P is block diagonal. Q is omitted if there are more than `MAX_BLOCK_SIZE` columns.
    """
    row_count, column_count = reshape_to_matrix(p.get_value(borrow=True)).shape
    if min(row_count, column_count) == 1 or row_count > MAX_WHITENED_ROWS:
        return WhitenedMatrix(D, 1.0, [])

    block_count = math.ceil(row_count / MAX_BLOCK_SIZE)
    block_size = math.ceil(row_count / block_count)
    padded_row_count = block_count * block_size
    P = _create_identity_state(p, "P", (block_count, block_size, block_size))

    def split_into_blocks(X: TensorVariable) -> TensorVariable:
        if padding := padded_row_count - row_count:
            X = pt.concatenate([X, pt.zeros((padding, column_count), p.dtype)])
        return X.reshape((block_count, block_size, column_count))

    W, N = P @ split_into_blocks(D), P @ split_into_blocks(noise)
    updates = [(P, _build_next_whitening_matrix(P, N @ N.mT))]
    W, N = (X.reshape((padded_row_count, column_count))[:row_count] for X in (W, N))
    if column_count <= MAX_BLOCK_SIZE:
        Q = _create_identity_state(p, "Q", (column_count, column_count))
        W, N = W @ Q, N @ Q
        updates.append((Q, _build_next_whitening_matrix(Q, N.T @ N)))

    power = pytensor.shared(1.0, name=format_state_name("power", p))  # the mean of ‖W‖²/‖D‖²
    ratio = ((W**2).sum() + get_smallest_normal(p)) / ((D**2).sum() + get_smallest_normal(p))
    updates.append((power, (power + ratio) / 2))
    return WhitenedMatrix(W, 1 / pt.sqrt(power), updates)


def _create_identity_state(p: SharedVariable, name: str, shape: tuple[int, ...]) -> SharedVariable:
    identities = np.broadcast_to(np.eye(shape[-1], dtype=p.dtype), shape).copy()
    return pytensor.shared(identities, name=format_state_name(name, p))


def _build_next_whitening_matrix(P: SharedVariable, C: TensorVariable) -> TensorVariable:
    """Return `P`, contracted along the directions in which its output covariance `C` is large.

    S is positive definite, so P remains so. Adding 1% of the identity bounds its condition number.
    """
    identity = np.eye(P.get_value(borrow=True).shape[-1], dtype=P.dtype)

    def compute_mean_eigenvalue(matrix: TensorVariable) -> TensorVariable:
        return (matrix * identity).sum(axis=(-2, -1), keepdims=True) / len(identity)

    C = C / (compute_mean_eigenvalue(C) + get_smallest_normal(P))
    norm = pt.sqrt((C**2).sum(axis=(-2, -1), keepdims=True) + get_smallest_normal(P))
    S = identity - 0.3 * (C - compute_mean_eigenvalue(C) * identity) / norm
    P_ = S @ P @ S
    return 0.99 * P_ / compute_mean_eigenvalue(P_) + 0.01 * identity
