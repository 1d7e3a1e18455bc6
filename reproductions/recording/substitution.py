"""Replace a script's update rule by a method, and leave its other state as it was."""

from collections.abc import Mapping, Sequence

from pytensor.compile import SharedVariable
from pytensor.gradient import disconnected_grad
from pytensor.graph import Variable, ancestors, graph_replace

from reproductions.common.errors import InputError
from reproductions.methods.adapter import UpdateMap
from reproductions.problems.state_names import assign_state_names
from reproductions.recording.direction import is_gradient_ascent
from reproductions.recording.training_function import (
    Training,
    depends_on,
    list_differentiated_variables,
    select_gradient,
    select_parameters,
)


class ScriptRule:
    """The update rule of a script. `param_choices` are the names or numbers from --params.

    Attributes:
        params: The variables that it trains.
        cost: The cost that it differentiates, negated if it ascends the gradient.
    """

    def __init__(self, training: Training, param_choices: Sequence[str]) -> None:
        training_function, cost_index, functions, gradients = training
        output = training_function.outputs[cost_index]
        self._training_function = training_function
        self._functions = functions
        self._gradient_results = [result for gradient in gradients for result in gradient.results]
        # A script may store the gradients in one function, and apply them in a second.
        read_by_cost = set(ancestors([output]))
        stored = training_function.updates.keys() - read_by_cost
        self._rule_functions = [training_function] + [
            function
            for function in functions
            if function is not training_function
            and function.updates.keys() & read_by_cost
            and depends_on(function.updates.values(), stored)
        ]
        self._updates: UpdateMap = {}
        for function in reversed(self._rule_functions):
            self._updates |= function.updates
        self.params = select_parameters(output, self._updates, gradients, param_choices)
        self._param_updates = [self._updates[param] for param in self.params]

        relevant = [g for g in gradients if {*list_differentiated_variables([g])} & {*self.params}]
        self.cost = output
        if gradient := select_gradient(output, self._updates.values(), relevant):
            constants = {v: disconnected_grad(v) for v in gradient.consider_constant}
            self.cost = graph_replace(gradient.cost, constants, strict=False)
            cost_gradients = [g for g in relevant if g.cost is gradient.cost]
            if is_gradient_ascent(training_function, self.params, cost_gradients):
                self.cost = -self.cost
        if depends_on(training_function.givens, self.params):
            raise InputError(
                "The training function's `givens` replace a parameter, or a value computed from "
                "one, so its rule can't be replaced. Apply them to the cost with theano.clone."
            )

    def describe_parameters(self) -> str:
        """Return the names of `params`."""
        names = assign_state_names([], self.params)
        return ", ".join(names.values())

    def replace_updates(self, new_updates: UpdateMap) -> None:
        """Recompile the script's functions, with `new_updates` in place of the rule's."""
        function = self._training_function
        # Other state may use a parameter's new value, as an average of the iterates does.
        new_values = {
            function.updates[param]: new_updates.get(param, param)
            for param in self.params
            if param in function.updates and function.updates[param].owner
        }
        kept = {v: value for v, value in function.updates.items() if v not in self.params}
        graphs = [*function.outputs, *kept.values()]
        graphs = [new_values.get(graph, graph) for graph in graphs]
        graphs = graph_replace(graphs, new_values, strict=False)
        outputs = graphs[: len(function.outputs)]
        kept = dict(zip(kept, graphs[len(outputs) :], strict=True))

        removed = {*self.params, *self._find_unused_state(outputs, kept)}
        function.replace_graphs(outputs, _omit_keys(kept, removed) | new_updates)
        for other in self._rule_functions[1:]:
            other.replace_graphs(other.outputs, _omit_keys(other.updates, removed))

    def _find_unused_state(self, outputs: list[Variable], kept: UpdateMap) -> set[SharedVariable]:
        """Return the state that carries gradients to the parameters, and is read by nothing else.

        State that doesn't depend on a gradient, such as a decaying rate, is never included.
        """
        read_by_rule = _find_read_state(self._param_updates, self._updates)
        rule_state = {
            variable
            for variable in read_by_rule - {*self.params}
            if depends_on([self._updates[variable]], self._gradient_results)
        }
        updates = _omit_keys(self._updates | kept, {*self.params})
        other_graphs = [*outputs, *_omit_keys(kept, rule_state).values()]
        for function in self._functions:
            if function is not self._training_function:
                other_graphs += function.outputs
            if function not in self._rule_functions:
                other_graphs += function.updates.values()
        return rule_state - _find_read_state(other_graphs, updates)


def _find_read_state(graphs: list[Variable], updates: UpdateMap) -> set[SharedVariable]:
    """Return the keys of `updates` that `graphs` read, directly or through other updates."""
    state: set[SharedVariable] = set()
    while new_state := updates.keys() & set(ancestors(graphs)) - state:
        state |= new_state
        graphs = [updates[variable] for variable in new_state]
    return state


def _omit_keys(updates: Mapping[SharedVariable, Variable], keys: set[SharedVariable]) -> UpdateMap:
    return {variable: value for variable, value in updates.items() if variable not in keys}
