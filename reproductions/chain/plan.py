"""The jobs of each study in the parity table. A point is one combination of settings."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from reproductions.chain.settings import DEFAULTS, METHODS, Settings, estimate_tau_range
from reproductions.common.errors import InputError
lazy from reproductions.chain.programs import Program, load_program
lazy from reproductions.methods.specs import Method, Spec, parse_methods

STUDIES = ("rates", "random", "tau", "epsilon", "size", "range")
OTHER_PROGRAM_SIZES = (8, 16, 32, 64)

# The percentage of runs solved at each k, from Jialin Lu's draft "Mitigating the failures of
# gradient-based program induction".
PUBLISHED_SIZES = (4, 8, 16, 32, 64, 128, 256)
PUBLISHED_PERCENTAGES = {
    "relaxed": (100, 65, 12, 0, 0, 0, 0),
    "gumbel": (100, 87, 27, 0, 0, 0, 0),
    "ste": (100, 100, 100, 88, 29, 3, 0),
    "bop": (100, 100, 100, 100, 100, 100, 100),
}


class Job(NamedTuple):
    """Seeds 0 to `seed_count` − 1 of one point in a study."""

    study: str
    settings: Settings
    seed_count: int
    method: Method
    program: Program


def build_plan(
    quick: bool = False,
    studies: Sequence[str] = (),
    methods: Sequence[Spec] = (),
    sizes: Sequence[int] = (),
    seeds: int | None = None,
    max_epochs: int | None = None,
    program: str | Callable[..., object] = "chain",
) -> list[Job]:
    """Return the jobs of `studies`, or of all studies. The other arguments override defaults.

    `methods` and `sizes` apply to the studies "rates" and "random". If either is given, `studies`
    defaults to "rates" alone, which is also the only study of a `program` other than the chain.
    """
    loaded_program = load_program(program)
    overrides: dict[str, Any] = {} if max_epochs is None else {"max_epochs": max_epochs}
    if loaded_program.name != "chain":
        if set(studies) - {"rates"}:
            raise InputError(f"The only study of the program {loaded_program.name} is rates.")
        sizes = sizes or (OTHER_PROGRAM_SIZES[:2] if quick else OTHER_PROGRAM_SIZES)
        overrides["target"] = loaded_program.default_target
    studies = studies or (["rates"] if methods or sizes else STUDIES)
    requested = parse_methods(methods or METHODS, is_boolean=True)
    by_label = {m.label: m for m in [*parse_methods(["bop"], is_boolean=True), *requested]}
    jobs = []
    for study, seed_count, point in _generate_points(quick, [m.label for m in requested], sizes):
        if study in studies:
            settings = Settings.of(**point | overrides)
            method = by_label[settings.method]
            jobs.append(Job(study, settings, seeds or seed_count, method, loaded_program))
    return jobs


def _generate_points(
    quick: bool, methods: Sequence[str], sizes: Sequence[int]
) -> Iterator[tuple[str, int, dict[str, Any]]]:
    """Yield each point's study, default seed count and arguments of `Settings.of`."""
    seed_count = 10 if quick else 100
    for method in methods:
        default_sizes = [4, 16, 128] if quick else [*PUBLISHED_SIZES]
        if method == "bop":
            default_sizes.append(1024)
        for k in dict.fromkeys(sizes or default_sizes):
            yield "rates", seed_count, {"method": method, "k": k}
        for k in dict.fromkeys(sizes or ((128, 1024) if method == "bop" else (16,))):
            yield "random", seed_count, {"method": method, "k": k, "target": "random"}

    seed_count = 10 if quick else 30
    bop = {"method": "bop", "k": 128}
    for tau in (0.0, 1e-4, 1e-3, 3e-3, 0.01, 0.1, 1.0, 10.0, 99.0, 150.0, 250.0, 1000.0):
        yield "tau", seed_count, bop | {"tau": tau}
    for exponent in range(-10, -1):
        yield "epsilon", seed_count, bop | {"epsilon": float(f"1e{exponent}")}

    seed_count = 1 if quick else 3
    for k in (64, 256, 1024, 4096, 16384, *(() if quick else (32768, 40960, 49152, 65536))):
        for tau in (0.1, 10.0):
            yield "size", seed_count, bop | {"k": k, "tau": tau}
    for gamma in (0.999, 0.9999, 0.99999, 0.999999):
        for k in (128, 1024) if quick else (128, 1024, 8192, 65536):
            _, max_tau = estimate_tau_range(k, gamma, DEFAULTS["bop"]["epsilon"])
            for exponent in range(-5, 1):
                for mantissa in (0.5, 1.5):  # on either side of max_tau, which is a power of ten
                    tau = float(f"{mantissa * 10**exponent * max_tau:.3g}")
                    point = {"k": k, "gamma": gamma, "tau": tau, "max_epochs": 2 * k}
                    yield "range", 1 if k > 10_000 else seed_count, bop | point
