"""Infer from its name what each argument of a user's rule receives, and call the rule."""

import inspect
from collections.abc import Callable, Collection, Mapping
from enum import Enum
from inspect import Parameter, Signature
from types import FunctionType
from typing import Protocol, TypeGuard

from reproductions.common.code_origin import get_source_file, is_project_file
from reproductions.common.errors import InputError
from symbolic.updates.hyperparameters import get_rule_signature


class Role(Enum):
    """What an argument receives, if it is not a hyperparameter. Messages use the value."""

    COST = "the cost"
    GRADIENTS = "the gradients"
    LIST = "a list of the parameters"
    VECTOR = "one flat vector"


ARGUMENT_NAMES = {
    Role.COST: ["cost", "loss", "objective", "error", "loss_or_grads", "cost_or_grads"],
    Role.GRADIENTS: ["grads", "gradients", "gparams", "grad_params", "gs", "grad", "gradient", "g"],
    Role.LIST: ["params", "parameters", "weights", "variables", "param_list", "ps", "ws", "xs"],
    Role.VECTOR: ["x", "w", "p", "theta", "param", "vector"],
}
# An optimizer object builds its updates in the first of these methods that it has.
_UPDATE_METHODS = "get_updates", "updates", "__call__"

_ROLES_BY_NAME = {name: role for role, names in ARGUMENT_NAMES.items() for name in names}
_PARAMETER_ROLES = {Role.LIST, Role.VECTOR}
_OBJECTIVE_ROLES = {Role.COST, Role.GRADIENTS}


class HasUpdates(Protocol):
    @property
    def get_updates(self) -> Callable[..., object]: ...


AnyRule = Callable[..., object] | HasUpdates


def is_rule(value: object) -> TypeGuard[AnyRule]:
    """Return whether `value` is a function, a class, or an object with an update method."""
    return callable(value) or _find_update_method(value) is not None


def get_update_function(rule: object) -> Callable[..., object]:
    """Return the function that builds the updates: `rule` itself, or one of its methods."""
    method_name = _find_update_method(rule)
    if method_name == "__call__" and not isinstance(rule, type):
        method_name = None  # the object itself may declare a signature, as a decorator does
    function = getattr(rule, method_name) if method_name else rule
    if not callable(function):
        raise TypeError(f"{rule!r} is not a rule.")
    return function


def list_arguments(rule: object) -> list[Parameter]:
    """Return the named arguments of `rule`. A class has its constructor's and its method's."""
    signatures = _list_signatures(rule)
    return [argument for signature in signatures for argument in _list_named_arguments(signature)]


class RuleCall:
    """The assignment of graphs to the arguments of `rule` that are not among `bound_names`.

    A class needs two calls: its constructor, and then its update method. `RuleCall()` raises
    InputError, which names the rule as `label`, if the arguments' names are ambiguous.
    """

    def __init__(self, rule: object, bound_names: Collection[str], label: str) -> None:
        self._signatures = _list_signatures(rule)
        self._label = label
        self._unbound = [arg for arg in list_arguments(rule) if arg.name not in bound_names]
        self._is_positional = _has_standard_signature(rule)
        if self._is_positional:
            names = [argument.name for argument in self._unbound]
            self.roles = dict(zip(names, [Role.COST, Role.LIST], strict=False))
        else:
            self.roles = _infer_roles(self._unbound)
        self._check_roles(rule)
        self._check_arguments(rule, bound_names)

    def apply(
        self, rule: object, graphs: Mapping[Role, object], keywords: Mapping[str, object]
    ) -> object:
        """Call `rule`, which may be a copy of the original, with `graphs` and `keywords`."""
        values = {name: graphs[role] for name, role in self.roles.items()} | dict(keywords)
        calls = self._distribute_arguments(values)
        if len(calls) > 1 and isinstance(rule, type):
            constructor_args, constructor_kwargs = calls[0]
            rule = rule(*constructor_args, **constructor_kwargs)
        args, kwargs = calls[-1]
        return get_update_function(rule)(*args, **kwargs)

    def describe_parameter_form(self) -> str:
        """Return a hint on whether the parameters are a list or a vector, and how to change it."""
        name, role = next(item for item in self.roles.items() if item[1] in _PARAMETER_ROLES)
        description = f"The argument {name} is {role.value}."
        if self._is_positional:
            return description
        (other_role,) = _PARAMETER_ROLES - {role}
        return f"{description} One named {ARGUMENT_NAMES[other_role][0]} is {other_role.value}."

    def _distribute_arguments(
        self, values: Mapping[str, object]
    ) -> list[tuple[list[object], dict[str, object]]]:
        """Return the positional and the keyword arguments of each call.

        A value goes to each call whose signature names it, or to the first call if none does.
        """
        names_by_call = [
            {argument.name for argument in _list_named_arguments(signature)}
            for signature in self._signatures
        ]
        names_by_call[0] |= set(values).difference(*names_by_call)
        calls = []
        for signature, names in zip(self._signatures, names_by_call, strict=True):
            kwargs = {name: value for name, value in values.items() if name in names}
            args = []
            # Leading graphs are positional, since a decorator's wrapper may name them differently.
            for argument in signature.parameters.values():
                if argument.name not in self.roles or argument.kind is Parameter.KEYWORD_ONLY:
                    break
                args.append(kwargs.pop(argument.name))
            calls.append((args, kwargs))
        return calls

    def _check_roles(self, rule: object) -> None:
        """Require one argument for the parameters, and one for the cost or the gradients."""
        names = [name for name, role in self.roles.items() if role in _PARAMETER_ROLES]
        if not names:
            cause = "no argument is named for the parameters, such as params"
        elif len(names) > 1:
            cause = f"both {names[0]} and {names[1]} are named for the parameters"
        elif _OBJECTIVE_ROLES.isdisjoint(self.roles.values()):
            cause = "no argument is named for the cost or its gradients, such as cost or grads"
        else:
            return
        raise InputError(f"In {self._label}, {cause}. {self._suggest_wrapper(rule)}")

    def _check_arguments(self, rule: object, bound_names: Collection[str]) -> None:
        """Require a value for each required argument, and reject unknown keywords."""
        for argument in self._unbound:
            if _is_required(argument) and argument.name not in self.roles:
                raise InputError(
                    f"{self._label} needs a value for {argument.name}. If it is a hyperparameter, "
                    f'add it as in "{self._label}[{argument.name}=0.1]". '
                    f"{self._suggest_wrapper(rule)}"
                )
        calls = self._distribute_arguments(dict.fromkeys([*self.roles, *bound_names]))
        for signature, (args, kwargs) in zip(self._signatures, calls, strict=True):
            try:
                signature.bind(*args, **kwargs)
            except TypeError as error:
                raise InputError(f"{self._label}{signature} can't be called: {error}.") from error

    def _suggest_wrapper(self, rule: object) -> str:
        """Return a hint with the source of a wrapper around `rule`, for the user to complete."""
        argument_lists = [
            [f"{arg.name}=..." for arg in _list_named_arguments(signature) if _is_required(arg)]
            for signature in self._signatures
        ]
        argument_lists[-1] = argument_lists[-1] or ["..."]
        argument_lists[0].append("**hyperparameters")
        *constructor_call, last_call = (f"({', '.join(items)})" for items in argument_lists)
        method_name = _find_update_method(rule)
        attribute = "" if method_name in (None, "__call__") else f".{method_name}"
        rule_name = self._label.rpartition(":")[2]
        expression = "".join([rule_name, *constructor_call, attribute, last_call])
        return (
            "To assign the arguments explicitly, complete this wrapper and use it as the method:\n"
            f"    def wrapped(cost, params, **hyperparameters):\n        return {expression}"
        )


def _infer_roles(arguments: list[Parameter]) -> dict[str, Role]:
    """Return the role that each argument's name implies.

    An argument with a default is a hyperparameter, unless it is needed to fill a mandatory role.
    """
    required_names = {argument.name for argument in arguments if _is_required(argument)}
    roles: dict[str, Role] = {}
    for role_group in _OBJECTIVE_ROLES, _PARAMETER_ROLES:
        matches = {}
        for argument in arguments:
            role = _ROLES_BY_NAME.get(argument.name.lower().removeprefix("all_"))
            if role and role in role_group:
                matches[argument.name] = role
        roles |= {name: role for name, role in matches.items() if name in required_names} or matches
    return roles


def _has_standard_signature(rule: object) -> bool:
    """Return whether `rule` is built in or has `@update_rule`, and so takes (cost, params)."""
    function = getattr(rule, "func", rule)
    if inspect.isclass(function):
        function = function.__init__
    return is_project_file(get_source_file(function))


def _find_update_method(rule: object) -> str | None:
    """Return the name of the method that builds the updates of a class or an instance."""
    rule_class = rule if isinstance(rule, type) else type(rule)
    for name in _UPDATE_METHODS:
        member = inspect.getattr_static(rule_class, name, None)
        if isinstance(member, FunctionType | staticmethod | classmethod):
            return name
    return None


def _list_signatures(rule: object) -> list[Signature]:
    """Return the signature of the update function, after the constructor's if `rule` is a class."""
    signature = get_rule_signature(get_update_function(rule))
    method_name = _find_update_method(rule)
    if not (method_name and isinstance(rule, type)):
        return [signature]
    if inspect.isfunction(inspect.getattr_static(rule, method_name)):  # drop `self`
        signature = signature.replace(parameters=list(signature.parameters.values())[1:])
    return [get_rule_signature(rule), signature]


def _list_named_arguments(signature: Signature) -> list[Parameter]:
    variadic = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
    return [argument for argument in signature.parameters.values() if argument.kind not in variadic]


def _is_required(argument: Parameter) -> bool:
    return argument.default is Parameter.empty
