"""The list of experiments, and the functions that run, evaluate and draw all of them."""

from contextlib import suppress
from pathlib import Path

from reproductions.common.errors import InputError, MissingInputError
from reproductions.experiments import (
    banana,
    banana_learning_rates,
    chf2_comparison,
    chf_ablation,
    chf_plateaus,
    exact_gradient,
    gradient_noise,
    gradient_tracking,
    hyperparameter_sensitivity,
    layer_rescaling,
    local_minima,
    network_depth,
    noise_floor,
    optimizer_comparison,
    parity_chain,
    parity_programs,
    parity_relaxation,
    tuned_comparison,
    valley_oscillation,
)
from reproductions.experiments.claim import Claim
from reproductions.experiments.sweeps import Results, Sweep, SweepSizes
from reproductions.sweep import network_training

FUNK_POST = 'Simon Funk, "CHF loses to RMSprop"'
LU_POST = 'Jialin Lu, "Solving the TerpreT problem"'
# The report lists the claims in this order.
EXPERIMENTS_BY_POST = {
    FUNK_POST: [
        optimizer_comparison.EXPERIMENT,
        tuned_comparison.EXPERIMENT,
        hyperparameter_sensitivity.EXPERIMENT,
        chf_ablation.EXPERIMENT,
        exact_gradient.EXPERIMENT,
        local_minima.EXPERIMENT,
        chf_plateaus.EXPERIMENT,
        banana.EXPERIMENT,
        gradient_tracking.EXPERIMENT,
        chf2_comparison.EXPERIMENT,
        banana_learning_rates.EXPERIMENT,
        gradient_noise.EXPERIMENT,
        layer_rescaling.EXPERIMENT,
        network_depth.EXPERIMENT,
        noise_floor.EXPERIMENT,
        valley_oscillation.EXPERIMENT,
    ],
    LU_POST: [
        parity_chain.EXPERIMENT,
        parity_relaxation.EXPERIMENT,
        parity_programs.EXPERIMENT,
    ],
}
EXPERIMENTS = [experiment for group in EXPERIMENTS_BY_POST.values() for experiment in group]
MEASUREMENTS = [experiment.measurement for experiment in EXPERIMENTS if experiment.measurement]
# For `descent plot`. A measurement's name is the kind in its manifest, except that the parity table
# has the kind "parity-table".
FIGURES_BY_KIND = {
    measurement.name: measurement.draw_figures
    for measurement in MEASUREMENTS
    if measurement.draw_figures and measurement.name != parity_chain.NAME
}


def plan_sweeps(quick: bool) -> dict[str, Sweep]:
    """Return the sweeps of all experiments, by the name of their subdirectory."""
    sweeps: dict[str, Sweep] = {}
    for experiment in EXPERIMENTS:
        sweeps |= experiment.plan_sweeps(SweepSizes(quick))
    return sweeps


def run_experiments(
    directory: Path, data: Path | None, quick: bool, label: str | None, jobs: int
) -> None:
    """Run each sweep and then each measurement, unless `directory` has its current results."""
    for name, sweep in plan_sweeps(quick).items():
        table = network_training.train(
            out=directory / name, data=data, quick=quick, label=label, jobs=jobs, **vars(sweep)
        )
        if (table["status"] == "failed").any():
            raise InputError(f"A run in {directory / name} failed with the error above.")
    for measurement in MEASUREMENTS:
        measurement.run(directory / measurement.name, data, quick, label)


def evaluate_claims(results: Results) -> tuple[dict[str, list[Claim]], list[str]]:
    """Return the claims that `results` can decide, by post, and a message for each missing input.

    Raise InputError if no claim can be decided.
    """
    claims_by_post: dict[str, list[Claim]] = {}
    missing_inputs = []
    for post, experiments in EXPERIMENTS_BY_POST.items():
        evaluators = [evaluate for experiment in experiments for evaluate in experiment.claims]
        for evaluate in evaluators:
            try:
                evaluated = evaluate(results)
                claims = [evaluated] if isinstance(evaluated, Claim) else list(evaluated)
            except MissingInputError as error:
                missing_inputs.append(error.message)
            except KeyError as error:
                missing_inputs.append(f"{results.directory} has no runs of {error}.")
            else:
                claims_by_post.setdefault(post, []).extend(claims)
    if not claims_by_post:
        raise InputError(f"{missing_inputs[0]} Run without --stored to compute the results.")
    return claims_by_post, list(dict.fromkeys(missing_inputs))


def draw_figures(results: Results, output_directory: Path) -> None:
    """Draw every figure whose tables are in `results`."""
    for experiment in EXPERIMENTS:
        for draw in experiment.sweep_figures:
            with suppress(MissingInputError):
                draw(results, output_directory)
    for measurement in MEASUREMENTS:
        if measurement.draw_figures:
            with suppress(MissingInputError):
                measurement.draw_figures(results.directory / measurement.name, output_directory)
