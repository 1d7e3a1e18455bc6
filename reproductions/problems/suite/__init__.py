"""The suite's problems. Each has float32 weights, batches in a fixed order, and validation data.

A rule may be designed and tuned on the design problems. The held-out problems only test it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from reproductions.problems.groups import (
    HELD_OUT,
    MODELS_GROUP,
    NETWORKS_GROUP,
    OTHERS_GROUP,
    UNEVEN_GROUP,
)
from reproductions.problems.problem import Problem
from reproductions.problems.small_models import MODELS
from reproductions.problems.suite import held_out, networks, others, uneven


@dataclass(frozen=True)
class SuiteProblem:
    """A function from a seed to a problem, with its title and group in the report."""

    title: str
    group: str
    build_problem: Callable[[int], Problem]
    dataset_name: str = ""  # set if it reads a data set that the user may have to supply
    depends_on_seed: bool = True


def get_suite_problems(dataset_loaders: networks.DatasetLoaders) -> dict[str, SuiteProblem]:
    """Return every problem by name. No data is loaded or generated until a problem is built."""
    network_problems = {
        name: SuiteProblem(
            config.title,
            NETWORKS_GROUP,
            partial(config.build_problem, dataset_loaders),
            config.dataset_name,
        )
        for name, config in networks.NETWORKS.items()
    }
    return network_problems | _SELF_CONTAINED_PROBLEMS


def _define_model(name: str, title: str, **sizes: int) -> dict[str, SuiteProblem]:
    """Return the entry for `MODELS[name]` with these `sizes`."""
    return {name: SuiteProblem(title, MODELS_GROUP, lambda seed: MODELS[name](seed=seed, **sizes))}


_SELF_CONTAINED_PROBLEMS = {
    **_define_model(
        "transformer", "A transformer", batch=8, length=16, width=32, heads=4, vocabulary=64
    ),
    **_define_model("lstm", "An LSTM", batch=16, length=16, width=32, vocabulary=64),
    **_define_model(
        "factorisation",
        "A matrix factorisation",
        batch=256,
        users=3000,
        items=1500,
        width=32,
        steps=300,
    ),
    **_define_model("counts", "A count regression", batch=512, features=32, spread=30, steps=300),
    **_define_model("residual", "A residual network", batch=64, width=64, depth=2),
    **_define_model("vae", "A variational autoencoder", batch=32, width=64, latent=8),
    "uneven-logistic": SuiteProblem(
        "Logistic regression, uneven units", UNEVEN_GROUP, uneven.build_logistic_regression
    ),
    "uneven-absolute": SuiteProblem(
        "Absolute error, uneven units", UNEVEN_GROUP, uneven.build_l1_regression
    ),
    "mixture-density": SuiteProblem(
        "A mixture density network", OTHERS_GROUP, others.build_mixture_density_network
    ),
    "siamese": SuiteProblem("A Siamese embedding", OTHERS_GROUP, others.build_siamese_network),
    "graph": SuiteProblem("A graph network", OTHERS_GROUP, others.build_graph_network),
    "physics": SuiteProblem("A physics-informed network", OTHERS_GROUP, others.build_burgers_pinn),
    "flow": SuiteProblem("A normalising flow", OTHERS_GROUP, others.build_normalising_flow),
    "adding": SuiteProblem("A plain RNN that adds", OTHERS_GROUP, others.build_adding_rnn),
    "survival": SuiteProblem("A survival network", HELD_OUT, held_out.build_survival_network),
    "quantiles": SuiteProblem("A quantile regression", HELD_OUT, held_out.build_quantile_network),
    "experts": SuiteProblem("A mixture of experts", HELD_OUT, held_out.build_mixture_of_experts),
    "diffusion": SuiteProblem("A diffusion model's denoiser", HELD_OUT, held_out.build_denoiser),
    "image-fit": SuiteProblem("An image fitted by sines", HELD_OUT, held_out.build_sine_network),
}
