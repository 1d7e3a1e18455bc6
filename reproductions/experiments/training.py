"""The training loop of the measurements on the post's network and on narrow versions of it.

A sweep records only scalars and norms of a rule's state. These measurements need the weights and
the state themselves, or they change them during a run.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from reproductions.data import Dataset
from reproductions.methods.specs import parse_methods
from reproductions.methods.step_builder import Step, build_step
from reproductions.problems.architecture import Architecture
from reproductions.problems.network import BATCH_SIZE, HIDDEN_SIZES, Network
from reproductions.problems.problem import Problem, concatenate_flat
from reproductions.sweep.trainer import Trainer
from symbolic import fast_mode
from symbolic.full_batch.base import Batch
from symbolic.graph.variables import as_list


class NetworkRunner:
    """Trains many runs of built-in methods on one network, compiling each rule once."""

    def __init__(self, network: Network, dropout: bool = False) -> None:
        self.network = network
        self.dropout = dropout
        self.batches = list(network.iterate_minibatches(0, 1))
        self._trainers: dict[str, Trainer] = {}

    def build_problem(self, seed: int) -> Problem:
        return self.network.build_problem(seed, self.dropout)

    def start_run(self, spec: str, problem: Problem) -> Trainer:
        """Return the trainer of the rule in `spec`, reset to its initial state on `problem`.

        Runs of one rule share a trainer, so this ends the rule's previous run.
        """
        (method,) = parse_methods(spec)
        step = build_step(method, problem)
        if method.name not in self._trainers:
            self._trainers[method.name] = compile_trainer(step, self.network)
        trainer = self._trainers[method.name]
        trainer.set_state(Trainer(step).get_state())
        return trainer

    def iterate_epochs(
        self, trainer: Trainer, epoch_count: int, batches: Sequence[Batch] | None = None
    ) -> Iterator[float]:
        """Train on `batches` (default: the network's), and yield the mean cost after each epoch."""
        batches = self.batches if batches is None else batches
        for _ in range(epoch_count):
            yield trainer.train_epoch(batches, batches)

    def train_epochs(
        self, trainer: Trainer, epoch_count: int, batches: Sequence[Batch] | None = None
    ) -> list[float]:
        """Run `iterate_epochs` to its end, and return the costs."""
        return list(self.iterate_epochs(trainer, epoch_count, batches))

    def compute_final_cost(self, spec: str, problem: Problem, epoch_count: int) -> float:
        """Return the mean cost in the last epoch of a new run, or infinity if it diverges."""
        cost = np.inf
        for cost in self.iterate_epochs(self.start_run(spec, problem), epoch_count):
            if not np.isfinite(cost):
                return np.inf
        return cost


def build_training_step(spec: str, network: Network, seed: int) -> Step:
    """Return the graphs of a built-in method on `network`, without dropout."""
    (method,) = parse_methods(spec)
    return build_step(method, network.build_problem(seed, dropout=False))


def compile_trainer(step: Step, network: Network) -> Trainer:
    trainer = Trainer(step)
    trainer.compile_functions(fast_mode(), network.get_splits(0), network.iterate_minibatches(0, 1))
    return trainer


def list_cache_key_parts(specs: Iterable[str], network: Network) -> list[list[object]]:
    """Return the graphs of each method in `specs`, for a measurement's cache key."""
    return [build_training_step(spec, network, 0).list_cache_key_parts() for spec in specs]


def get_weight_vector(trainer: Trainer) -> np.ndarray:
    """Return a copy of the current weights as one vector."""
    params = as_list(trainer.step.problem.params)
    return concatenate_flat(param.get_value(borrow=True) for param in params)


def build_narrow_network(
    data: Dataset, hidden: Sequence[int], batch_size: int = BATCH_SIZE
) -> Network:
    """Return the post's network with the equal layer widths in `hidden`.

    The initial weights are scaled up from the post's 0.01, so that a hidden layer has the same gain
    as in the post. With 0.01, training would start on a plateau that the post's network lacks.
    """
    scale = 0.01 * math.sqrt(HIDDEN_SIZES[0] / hidden[0])
    return Network(data, hidden, batch_size, architecture=Architecture(init=scale))


def truncate_training_set(data: Dataset, image_count: int) -> Dataset:
    """Return `data` with at most its first `image_count` training images."""
    return replace(
        data,
        train_images=data.train_images[:image_count],
        train_labels=data.train_labels[:image_count],
    )


def get_full_batch(network: Network) -> Batch:
    """Return the whole training set as one batch."""
    return network.data.train_images, network.encode_labels(network.data.train_labels)


@np.errstate(all="ignore")
def compare_vectors(estimate: np.ndarray, reference: np.ndarray) -> dict[str, float]:
    """Return the relative error, the angle and the relative length, with infinity for NaN."""
    estimate_norm = np.linalg.norm(estimate)
    reference_norm = np.linalg.norm(reference)
    cosine = np.clip(estimate @ reference / (estimate_norm * reference_norm), -1, 1)
    metrics = {
        "error": np.linalg.norm(estimate - reference) / reference_norm,
        "angle": np.degrees(np.arccos(cosine)),
        "length": estimate_norm / reference_norm,
    }
    return {name: float(np.fmin(value, np.inf)) for name, value in metrics.items()}
