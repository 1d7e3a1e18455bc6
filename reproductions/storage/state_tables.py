"""A run's recorded state as tables, with a column for each name that `--watch` accepts.

In each function, `state_names` is `Header.state_names`: the `scalars`, and the size of each of the
`arrays`. It is empty if the run's state wasn't recorded.
"""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from reproductions.storage.manifest import Json
from reproductions.storage.runs import Record

DISTANCE_COLUMN = "step"  # the distance that the weights moved in an epoch


def describe_state_columns(state_names: Json) -> dict[str, str]:
    """Return an axis label for each column of `build_epoch_table`."""
    if not state_names:
        return {}
    scalars = {name: name for name in state_names["scalars"]}
    arrays = {name: f"RMS of {name}" for name in _group_arrays(state_names)}
    return {DISTANCE_COLUMN: "Distance moved per epoch"} | scalars | arrays


def build_epoch_table(records: Sequence[Record], state_names: Json) -> pd.DataFrame:
    """Return a row for each epoch whose state was recorded, with the values at its end."""
    recorded = [record for record in records if state_names and record.move is not None]
    epochs = pd.Index([record.row["epoch"] for record in recorded], name="epoch", dtype="int64")
    if not recorded:
        return pd.DataFrame(index=epochs)
    rows = [[record.move, *record.scalars] for record in recorded]
    scalars = pd.DataFrame(rows, epochs, [DISTANCE_COLUMN, *state_names["scalars"]])

    array_sizes = state_names["arrays"]
    array_rms = pd.DataFrame([record.arrays for record in recorded], epochs, list(array_sizes))
    group_rms = {}
    for name, members in _group_arrays(state_names).items():
        sizes = np.array([array_sizes[member] for member in members])
        weights = np.sqrt(sizes / max(1, sizes.sum()))
        group_rms[name] = np.hypot.reduce(array_rms[members].to_numpy() * weights, axis=1)
    return pd.concat([scalars, pd.DataFrame(group_rms, epochs)], axis=1)


def build_step_table(records: Sequence[Record], state_names: Json) -> pd.DataFrame:
    """Return a row for each step: its epoch, the cost before it, and each scalar after it."""
    columns = ["cost", *state_names.get("scalars", [])]
    tables = []
    for record in records:
        if len(record.steps):
            steps = pd.DataFrame(record.steps, columns=columns[: record.steps.shape[1]])
            tables.append(steps.assign(epoch=record.row["epoch"]))
    table = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
    return table.reindex(columns=["epoch", *columns])


def _group_arrays(state_names: Json) -> dict[str, list[str]]:
    """Return the arrays that each column covers: `acc` covers `acc[w0]`, `acc#2` and so on."""
    groups: dict[str, list[str]] = {}
    for name in state_names["arrays"]:
        stem = re.split(r"[\[#]", name)[0]
        if stem not in (DISTANCE_COLUMN, *state_names["scalars"]):
            groups.setdefault(stem, []).append(name)
    return groups | {name: [name] for name in state_names["arrays"] if name not in groups}
