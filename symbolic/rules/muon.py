"""Muon."""

import math
from collections.abc import Mapping
from typing import Annotated

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.tensor import TensorVariable

from symbolic.graph.variables import Updates, as_list
from symbolic.rules.adamw import AdamW
from symbolic.rules.ranges import AtLeastOne, Decay, NotNegative, Positive, SearchRange
from symbolic.updates.decorator import update_rule
from symbolic.updates.hidden_layers import LayerAnalysis
from symbolic.updates.hyperparameters import build_cosine_schedule
from symbolic.updates.state import create_state

_LAYOUT_HELP = (
    'A layout has a letter for each axis: "i" for inputs, "o" for outputs, "s" for a stack of '
    'matrices. For example, X @ W is "io", X @ W.T is "oi", and filters are "oiii".'
)


@update_rule
def Muon(
    cost: TensorVariable,
    params: list[SharedVariable],
    lr: Annotated[NotNegative, SearchRange(2e-4, 2)] = 0.02,
    beta: Decay = 0.95,
    adam_lr: Annotated[NotNegative, SearchRange(1e-5, 0.1)] = 0.001,
    weight_decay: NotNegative = 0.01,
    hidden: list[SharedVariable] | None = None,
    total_steps: AtLeastOne | None = None,
    epsilon: Positive = 1e-7,
    layouts: Mapping[SharedVariable, str] | None = None,
) -> Updates:
    """Return the updates of Muon (Jordan et al., 2024) for `hidden`, and of AdamW for the rest.

        m ← β·m + (1 − β)·g
        X = β·m + (1 − β)·g
        p ← p − lr_t·(√max(1, outputs/inputs) · NewtonSchulz(X/max(‖X‖, ε)) + weight_decay·p)

    Args:
        cost: The scalar to minimize, or a list of its gradients.
        params: The shared variables to update.
        lr: The peak of the learning rate lr_t of the hidden matrices.
        beta: The decay of the momentum m.
        adam_lr: The peak learning rate of the other parameters.
        weight_decay: The decoupled weight decay of both rules.
        hidden: The parameters that Muon updates. By default they are inferred from the graph of
            `cost`, and exclude embeddings, output layers and the first convolution.
        total_steps: The step at which a cosine decay of both rates reaches 0. None means no decay.
        epsilon: The lower bound of the norm that X is divided by.
        layouts: For a parameter whose layout can't be inferred from the graph, a letter for each
            axis, as in `{W: "oi"}`. "i" is for inputs, "o" for outputs, and "s" for an axis that
            indexes a stack of matrices, each of which is orthogonalized separately.
    """
    layers = LayerAnalysis(cost, params)
    hidden = layers.find_hidden_matrices() if hidden is None else as_list(hidden)
    if invalid_params := [p for p in hidden if p not in params or p.ndim < 2]:
        raise ValueError(
            f"hidden contains {invalid_params[0]}: expected only parameters of two or more axes."
        )
    layouts = {} if layouts is None else layouts
    _check_layouts(layouts, hidden)
    hidden = [p for p in hidden if p.get_value(borrow=True).size]

    t = pytensor.shared(0.0, name="t_muon")
    lr_t = lr if total_steps is None else lr * build_cosine_schedule(t, total_steps, warm_up=0)
    updates = [(t, t + 1)]
    if adamw_params := [p for p in params if p not in hidden and p.get_value(borrow=True).size]:
        updates += AdamW(
            cost,
            adamw_params,
            lr=adam_lr,
            beta1=0.9,
            beta2=0.95,
            epsilon=1e-10,
            weight_decay=weight_decay,
            warm_up=0,
            total_steps=total_steps,
        )
    for p, g in zip(params, pytensor.grad(cost, params), strict=True):
        if p in hidden:
            shape = p.get_value(borrow=True).shape
            m = create_state(p, "m")
            m_ = beta * m + (1 - beta) * g
            X = (beta * m_ + (1 - beta) * g).astype(p.dtype)
            layout = layouts.get(p) or _infer_layout(p, layers)
            d = _orthogonalize_matrices(X, shape, layout, pt.cast(epsilon, p.dtype))
            input_count, output_count = (_count_elements(shape, layout, role) for role in "io")
            scale = max(1, output_count / input_count) ** 0.5
            p_decayed = p * (1 - lr_t * weight_decay)
            updates += [(m, m_), (p, p_decayed - lr_t * scale * d)]
    return updates


def _orthogonalize_matrices(
    X: TensorVariable, shape: tuple[int, ...], layout: str, epsilon: TensorVariable
) -> TensorVariable:
    """Bring the singular values of each matrix in `X` near 1, by five Newton-Schulz iterations."""
    # The smaller dimension becomes the rows, so that A is the smaller of the two Gram matrices.
    sizes = {role: _count_elements(shape, layout, role) for role in "sio"}
    rows, columns = sorted("io", key=lambda role: (sizes[role], layout.find(role)))
    axes = [axis for role in ("s", rows, columns) for axis in _get_axes(layout, role)]
    roles = ("s", rows, columns) if "s" in layout else (rows, columns)
    X = X.transpose(axes).reshape([sizes[role] for role in roles])

    # This is X/max(‖X‖, ε), in two divisions so that no square overflows or underflows.
    X = X / pt.maximum(abs(X).max(axis=(-2, -1), keepdims=True), epsilon)
    X = X / pt.sqrt(pt.maximum((X**2).sum(axis=(-2, -1), keepdims=True), 1))
    for _ in range(5):
        A = X @ X.mT
        X = 3.4445 * X + (-4.775 * A + 2.0315 * (A @ A)) @ X
    return X.reshape([shape[axis] for axis in axes]).transpose(np.argsort(axes).tolist())


def _infer_layout(p: SharedVariable, layers: LayerAnalysis) -> str:
    """Return the layout of `p` in all its products. Square matrices may differ by a transpose."""
    shape = p.get_value(borrow=True).shape
    candidates = layers.get_layouts(p)
    if p.ndim == 2 and shape[0] == shape[1]:
        return "io"
    if None in candidates:
        cause = "its input axes can't be inferred from the graph of the cost"
    else:
        layout, *other_layouts = sorted(filter(None, candidates))
        is_square = _count_elements(shape, layout, "i") == _count_elements(shape, layout, "o")
        transposed = layout.translate(str.maketrans("io", "oi"))
        if not other_layouts or (is_square and other_layouts == [transposed]):
            return layout
        cause = f'it is used both as "{layout}" and as "{other_layouts[0]}"'
    raise ValueError(
        f"Muon needs the layout of {p}, of shape {shape}, but {cause}: "
        f"pass layouts={{{p}: ...}}. {_LAYOUT_HELP}"
    )


def _check_layouts(layouts: Mapping[SharedVariable, str], hidden: list[SharedVariable]) -> None:
    """Raise an error unless `layouts` maps matrices in `hidden` to valid layouts."""
    if not isinstance(layouts, Mapping):
        raise TypeError(f'layouts is {layouts!r}: pass a dict, such as {{W: "oi"}}.')
    for p, layout in layouts.items():
        if p not in hidden:
            raise ValueError(f"layouts has the key {p!r}, which is not a hidden matrix.")
        has_valid_length = isinstance(layout, str) and len(layout) == p.ndim
        if not (has_valid_length and set(layout) - {"s"} == {"i", "o"}):
            raise ValueError(f"{p} has {p.ndim} axes and the layout {layout!r}. {_LAYOUT_HELP}")


def _get_axes(layout: str, role: str) -> list[int]:
    """Return the axes whose letter in `layout` is `role`."""
    return [axis for axis, axis_role in enumerate(layout) if axis_role == role]


def _count_elements(shape: tuple[int, ...], layout: str, role: str) -> int:
    """Return the product of the lengths of the axes whose letter in `layout` is `role`."""
    return math.prod(shape[axis] for axis in _get_axes(layout, role))
