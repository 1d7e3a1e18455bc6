"""A run's trained weights, its recorded state, and predictions from them."""

from dataclasses import dataclass, field, fields, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytensor
from numpy.typing import ArrayLike
from pytensor.compile import Function, SharedVariable
from pytensor.graph import Variable, ancestors, graph_replace
from pytensor.tensor import TensorVariable

from reproductions.analysis.pooling import read_directories
from reproductions.analysis.selection import (
    BEST_EPOCH_COLUMN,
    Epoch,
    get_best_labels,
    get_selection_metric,
    select_epoch,
)
from reproductions.common.errors import InputError
from reproductions.problems.architecture import Architecture
from reproductions.problems.batches import check_dtypes
from reproductions.problems.model import Model
from reproductions.problems.problem import STATE_PREFIX, Problem
from reproductions.storage.manifest import Json, Manifest
from reproductions.storage.runs import Record, Run, open_sweep, read_records
from reproductions.storage.state_tables import build_epoch_table, build_step_table
from symbolic import fast_mode
from symbolic.graph.variables import as_list

_PREDICTION_BATCH_SIZE = 1000


@dataclass(frozen=True)
class Trained:
    """A run after `epoch`. `weights` are by name, in the order of the parameters."""

    key: Run
    epoch: int
    weights: dict[str, np.ndarray]
    manifest: Manifest
    records: list[Record] = field(repr=False)
    state_names: Json = field(repr=False)
    problem_state: dict[str, np.ndarray] = field(repr=False)  # by the keys of `Problem.get_state`

    @property
    def state(self) -> pd.DataFrame:
        """A row for each epoch: the distance moved as `step`, each scalar, and each array's RMS."""
        return build_epoch_table(self.records, self.state_names)

    @property
    def steps(self) -> pd.DataFrame:
        """A row for each step: its `epoch`, the `cost` before it, and each scalar after it."""
        return build_step_table(self.records, self.state_names)

    def predict(self, *values: ArrayLike, problem: Problem | None = None) -> np.ndarray:
        """Return the labels of an array of images, or evaluate the `predictions` of `problem`.

        Images are in the units of the training file, or are uint8 levels as `load` returns them.
        With a `problem`, `values` are the inputs on which its `predictions` depend, in its order.
        """
        if problem:
            function, inputs = self._compile_predictions(problem)
            if len(values) != len(inputs):
                raise InputError(f"The predictions need the inputs {inputs}: give one value each.")
            check_dtypes(values, inputs, "The call of `predict`")
            return function(*values)
        if "hidden" not in (self.manifest.settings or {}):
            raise InputError("These weights are for a user-defined problem: pass it as `problem`.")
        (images,) = values
        return self._predict_images(np.asarray(images))

    def _predict_images(self, images: np.ndarray) -> np.ndarray:
        """Return the built-in network's labels or, for an autoencoder, its reconstructions."""
        model = self._build_model()
        if images.ndim < 2 or images[:1].size != model.pixel_count:
            raise InputError(
                f"`images` has shape {images.shape}; expected {model.pixel_count} values per image."
            )
        images = images.reshape(len(images), -1)
        if images.dtype.kind not in "buif" or not np.isfinite(images).all():
            raise InputError("`images` must contain only finite numbers.")
        scale = 1
        if model.pixel_dtype == "uint8":
            scale = _get_pixel_scale(images, self.manifest.layout.get("pixel_scale"))
            model = replace(model, pixel_dtype="float64", divisor=255)
        function, _ = self._compile_predictions(model.build_problem(0, False))
        batches = np.split(
            images, range(_PREDICTION_BATCH_SIZE, len(images), _PREDICTION_BATCH_SIZE)
        )
        predictions = np.concatenate([function(batch * np.float64(scale)) for batch in batches])
        if model.architecture.autoencoder:
            return predictions
        return np.array(self.manifest.layout["classes"])[predictions]

    def _build_model(self) -> Model:
        """Return the run's network, which predicts an index into the stored classes."""
        layout = self.manifest.layout
        settings = self.manifest.settings or {}
        names = [option.name for option in fields(Architecture) if option.name in settings]
        return Model(
            layout.get("pixels") or len(self.weights["w0"]),
            layout["dtype"],
            np.arange(len(layout["classes"])),
            settings["hidden"],
            Architecture(**{name: settings[name] for name in names}),
            settings["dtype"],
        )

    def _compile_predictions(self, problem: Problem) -> tuple[Function, list[TensorVariable]]:
        """Return a function of the predictions at the trained values, and its input variables."""
        graph = problem.outputs if problem.predictions is None else problem.predictions
        if graph is None:
            raise InputError("The problem has no graph of `predictions`.")
        params = as_list(problem.params)
        param_shapes = [param.get_value(borrow=True).shape for param in params]
        weight_shapes = [weight.shape for weight in self.weights.values()]
        if param_shapes != weight_shapes:
            raise InputError(
                f"The parameters have shapes {param_shapes}, but the run's are {weight_shapes}."
            )
        dependencies = set(ancestors([graph]))
        values = dict(zip(params, self.weights.values(), strict=True))
        values |= self._get_trained_state(problem, dependencies)
        replacements = {
            variable: pytensor.shared(value, shape=variable.type.shape)
            for variable, value in values.items()
        }
        graph = graph_replace(graph, replacements, strict=False)
        inputs = [variable for variable in problem.inputs if variable in dependencies]
        return pytensor.function(inputs, graph, fast_mode(), allow_input_downcast=True), inputs

    def _get_trained_state(
        self, problem: Problem, dependencies: set[Variable]
    ) -> dict[SharedVariable, np.ndarray]:
        """Return the trained value of each state variable of `problem` among `dependencies`."""
        state = problem.get_state()
        params = as_list(problem.params)
        required = {
            key: variable
            for key, variable in state.items()
            if variable in dependencies and variable not in params
        }
        if required and not self.problem_state:
            raise InputError(
                f"The predictions use the state {list(required.values())}, which the checkpoint of "
                f"{self.key} doesn't identify. If an earlier release wrote it, train the run for "
                "one more epoch."
            )
        shapes = {key: value.shape for key, value in self.problem_state.items()}
        is_compatible = state.keys() == shapes.keys() and all(
            variable.get_value(borrow=True).shape == shapes[key]
            for key, variable in required.items()
        )
        if shapes and not is_compatible:
            raise InputError(
                f"The run was trained with the state {shapes}. Pass a problem whose `updates` "
                "has the same variables, with the same names and in the same order."
            )
        return {variable: self.problem_state[key] for key, variable in required.items()}


def _get_pixel_scale(images: np.ndarray, stored_scale: int | None) -> int:
    """Return the factor from `images` to levels from 0 to 255, given that of the training file.

    Raise InputError if the values can't be in the file's units, or if their units are ambiguous.
    """
    low, high = images.min(), images.max()
    scale = 1 if images.dtype == np.uint8 else stored_scale or 1
    max_value = 255 if scale == 1 else 1
    if low < 0 or high > max_value:
        raise InputError(
            f"`images` has values from {low:g} to {high:g}. Give pixels in the units of the "
            f"training file, from 0 to {max_value}, or uint8 levels from 0 to 255."
        )
    if scale != 1 or not 0 < high <= 1:
        return scale
    if stored_scale is None:
        raise InputError(
            "`images` has values from 0 to 1, and the release that trained this run didn't store "
            "the scale of its pixels. Run its training command again, which stores the scale."
        )
    if stored_scale != 1:
        raise InputError(
            "`images` is uint8 with only 0 and 1, which may be levels out of 255 or the training "
            "file's values from 0 to 1. Pass the file's values as floats."
        )
    if (images % 1).any():
        raise InputError(
            "`images` has fractions from 0 to 1, but the training file had integers from 0 to "
            "255. Give pixels in those units: `predict` divides them by 255."
        )
    return scale


def trained(
    folder: Path | str,
    method: str | None = None,
    *,
    seed: int | None = None,
    dropout: str | None = None,
    epoch: Epoch = None,
    by: str | None = None,
) -> Trained:
    """Load one run from the results directory `folder`.

    Args:
        method: A label. A rule's name selects its best hyperparameters, and empty brackets, as in
            "chf[]", select the run that was given none. Optional if there is only one rule.
        seed: Defaults to the lowest.
        dropout: "off" or "on". Defaults to "off" if there is such a run.
        epoch: "best" for the run's best validation epoch. Defaults to its last.
        by: The metric that selects the best hyperparameters and epoch, as in `descent summary`.
    """
    directory = Path(folder)
    last_row = _find_last_row(directory, method, seed, dropout, epoch, by)
    run = Run(last_row["method"], last_row["dropout"], int(last_row["seed"]))
    store = open_sweep(directory)
    if "script" in (store.manifest.settings or {}):
        raise InputError(
            f"{directory} has the costs of a script, but no weights. Make the script save them."
        )
    entry = store.get_current_entry(run)
    if entry is None or (checkpoint := store.read_checkpoint(entry)) is None:
        raise InputError(
            f"The checkpoint of {run} is missing from {directory / 'runs'}. "
            "Run its command with more epochs or in a new directory, which trains it from epoch 1."
        )
    selected_epoch = _get_selected_epoch(last_row, run)
    if checkpoint.epoch < selected_epoch:
        raise InputError(
            f"The checkpoint of {run} is of epoch {checkpoint.epoch}, but its rows reach epoch "
            f"{selected_epoch}. Run its command again, which brings the checkpoint up to date."
        )
    if not (weights_by_epoch := checkpoint.get_weights_by_epoch()):
        raise InputError(
            f"The checkpoint of {run} doesn't name the weights. Run its command again."
        )
    if selected_epoch not in weights_by_epoch:
        raise InputError(
            f"The checkpoint of {run} has the weights of the epochs {sorted(weights_by_epoch)}, "
            f"but not of epoch {selected_epoch}. A checkpoint keeps the last epoch and, since "
            "release 0.10.0, the best by validation accuracy and by validation cost. "
            "If an earlier release trained the run, train it again in a new directory."
        )
    arrays = weights_by_epoch[selected_epoch]
    return Trained(
        key=run,
        epoch=selected_epoch,
        weights={name: arrays[name] for name in arrays if not name.startswith(STATE_PREFIX)},
        manifest=store.manifest,
        records=read_records(store, entry),
        state_names=entry.header.state_names,
        problem_state={name: arrays[name] for name in arrays if name.startswith(STATE_PREFIX)},
    )


def _get_selected_epoch(last_row: pd.Series, run: Run) -> int:
    """Return the epoch whose weights are requested, given the run's row from `select_epoch`."""
    if BEST_EPOCH_COLUMN not in last_row:
        return int(last_row["epoch"]) - (last_row["status"] == "failed")
    if pd.isna(last_row[BEST_EPOCH_COLUMN]):
        raise InputError(f"{run} has no best epoch, since none has a finite validation metric.")
    return int(last_row[BEST_EPOCH_COLUMN])


def _find_last_row(
    directory: Path,
    method: str | None,
    seed: int | None,
    dropout: str | None,
    epoch: Epoch,
    by: str | None,
) -> pd.Series:
    """Return the last row, up to `epoch`, of the run that the arguments of `trained` select."""
    runs = read_directories([directory])
    runs = runs[runs["dropout"] == (dropout or runs["dropout"].min())]
    best_labels = {}
    if len(runs):
        metric = get_selection_metric(runs, by)
        runs = select_epoch(runs, epoch, metric)
        best_labels = get_best_labels(runs, metric)
    method = method or (min(best_labels) if len(best_labels) == 1 else "")
    label = best_labels.get(method, method.removesuffix("[]"))
    matches = runs[runs["method"] == label]
    if seed is not None:
        matches = matches[matches["seed"] == seed]
    if matches.empty:
        available = ", ".join(runs["method"].unique()) or "no runs"
        raise InputError(
            f"Name one run by its method, seed and dropout. {directory} has {available}."
        )
    rows = matches[matches["seed"] == matches["seed"].min()]
    last_row = rows.loc[rows["epoch"].idxmax()]
    if isinstance(epoch, int) and last_row["epoch"] < epoch and last_row["status"] == "ok":
        raise InputError(f"The selected run of {label} has no row for epoch {epoch}.")
    return last_row
