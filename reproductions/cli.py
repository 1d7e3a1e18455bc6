"""The `descent` command. Subcommands are imported lazily, so that `--help` is fast."""

import importlib

import click

# Subcommand: (module, summary). Each module defines a click command `main`, and also runs with
# `python -m`.
COMMANDS = {
    "mnist": ("mnist", "Train the post's network and plot cost against epoch."),
    "plot": ("plot", "Plot stored results, without training."),
    "summary": ("summary", "Tabulate each method's best hyperparameters, over seeds."),
    "banana": ("banana", "Compare methods on Rosenbrock's banana function."),
    "parity": ("parity", "Solve one parity chain and show its variables."),
    "parity-table": ("parity_table", "Measure success rates on the parity chain."),
    "claims": ("claims", "Test each claim of the two posts against a measurement."),
    "suite": ("suite", "Score rules against tuned AdamW on a suite of problems."),
    "diff": ("diff", "Compare a Theano listing with the port or another listing."),
    "theano": ("theano_script", "Run a Theano 0.7 script on PyTensor."),
}


class LazyGroup(click.Group):
    """A command group that imports a module of `COMMANDS` only to run it."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module_name, _ = COMMANDS[cmd_name]
        return importlib.import_module(f"reproductions.{module_name}").main

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="symbolic-descent")
def descent() -> None:
    """Re-run "CHF loses to RMSprop" and "Solving the TerpreT problem" on PyTensor."""
