"""Validation of hyperparameters against their annotated ranges, and the cosine schedule."""

import inspect
import math
from annotationlib import Format, ForwardRef
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import get_args

import numpy as np
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph import Variable
from pytensor.tensor import TensorVariable

type Hyperparameter = float | TensorVariable


@dataclass(frozen=True)
class Range:
    """The valid values of a hyperparameter. `symbolic.rules.ranges` has the usual ones."""

    description: str  # completes the error message "give a finite number that is ..."
    contains: Callable[[float], bool]

    def check_value(self, name: str, value: object) -> None:
        """Raise ValueError if `value`, a number or a shared variable, is out of range."""
        for number in _get_current_values(name, value):
            if not (math.isfinite(number) and self.contains(number)):
                raise ValueError(
                    f"{name} is {number:g}: give a finite number that is {self.description}."
                )

    def check_precision(self, name: str, value: object, params: Iterable[SharedVariable]) -> None:
        """Raise ValueError if, in a dtype of `params`, `value` overflows or becomes an invalid 0.

        The lower limit has a margin, because rules scale ε down and XLA flushes subnormals to 0.
        """
        for dtype in {p.dtype for p in params}:
            limits = np.finfo(dtype)
            low = 0 if self.contains(0) else float(limits.tiny / limits.eps)
            high = float(limits.max)
            for number in _get_current_values(name, value):
                if not low <= abs(number) <= high:
                    raise ValueError(
                        f"{name} is {number:g}, which is out of range for {dtype} parameters: give "
                        f"a number that is {self.description}, of magnitude {low:g} to {high:g}."
                    )


def _get_current_values(name: str, value: object) -> list[float]:
    """Return the numbers in a hyperparameter. A symbolic expression has none."""
    if isinstance(value, SharedVariable):
        return np.ravel(value.get_value()).tolist()
    if isinstance(value, Variable):
        return []
    if isinstance(value, Real) or (isinstance(value, np.ndarray) and value.ndim == 0):
        overflows_float = isinstance(value, int) and value.bit_length() > 1023
        return [math.inf if overflows_float else float(value)]
    raise TypeError(f"{name} must be a number or a shared variable, not {value!r}.")


def get_rule_signature(rule: Callable[..., object]) -> inspect.Signature:
    """Return the signature of `rule`, even if its annotations use names that only mypy imports.

    An annotation that is text, as under `from __future__ import annotations`, is evaluated if it
    can be.
    """
    signature = inspect.signature(rule, annotation_format=Format.FORWARDREF)
    parameters = dict(signature.parameters)
    for name, parameter in signature.parameters.items():
        if isinstance(parameter.annotation, str):
            try:
                annotation = ForwardRef(parameter.annotation).evaluate(globals=_get_globals(rule))
            except Exception:
                continue
            parameters[name] = parameter.replace(annotation=annotation)
    return signature.replace(parameters=list(parameters.values()))


def _get_globals(rule: Callable[..., object]) -> dict[str, object]:
    """Return the namespace that defines `rule`: a function, a class or a `partial` of either."""
    rule = inspect.unwrap(rule)
    if isinstance(rule, partial):
        return _get_globals(rule.func)
    return getattr(rule, "__globals__", None) or vars(inspect.getmodule(rule))


def get_declared_ranges(rule: Callable[..., object]) -> dict[str, Range]:
    """Return the `Range` of each annotated argument of `rule`."""
    return find_annotations(get_rule_signature(rule).parameters.values(), Range)


def find_annotations[T](parameters: Iterable[inspect.Parameter], kind: type[T]) -> dict[str, T]:
    """Return each parameter's `Annotated` metadata of type `kind`, also in `Positive | None`."""
    found = {}
    for parameter in parameters:
        for annotation in parameter.annotation, *get_args(parameter.annotation):
            for metadata in get_args(annotation):
                if isinstance(metadata, kind):
                    found[parameter.name] = metadata
    return found


def check_hyperparameters(rule: Callable[..., object], **hyperparameters: object) -> None:
    """Raise ValueError if one of `hyperparameters` is outside the range that `rule` declares.

    None is valid if it is the default, or if the annotation allows it, as in `Positive | None`.
    """
    parameters = get_rule_signature(rule).parameters
    for name, valid_range in get_declared_ranges(rule).items():
        parameter = parameters[name]
        is_optional = parameter.default is None or type(None) in get_args(parameter.annotation)
        if name in hyperparameters and not (is_optional and hyperparameters[name] is None):
            valid_range.check_value(name, hyperparameters[name])


def build_cosine_schedule(
    t: TensorVariable, total_steps: Hyperparameter, warm_up: Hyperparameter
) -> TensorVariable:
    """Return the learning rate at the zero-based step `t`, as a fraction of its peak.

    It rises linearly to 1 over the first `warm_up`·`total_steps` steps, decays along a cosine to 0
    at `total_steps`, and then stays 0.
    """
    warm_up_steps = warm_up * total_steps
    warm_up_factor = (t + 1) / pt.maximum(warm_up_steps, 1)
    progress = pt.clip((t - warm_up_steps) / (total_steps - warm_up_steps), 0, 1)
    return pt.minimum(warm_up_factor, (1 + pt.cos(np.pi * progress)) / 2)
