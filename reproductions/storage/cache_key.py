"""The cache key of a stored result: digests of everything that its numbers depend on."""

import functools
import hashlib
import json
import platform
import uuid
from dataclasses import dataclass, replace
from importlib.metadata import version

lazy from reproductions.storage.digest import compute_digest  # reading results needs no PyTensor

# Identifies a result within its directory, such as (method, dropout, seed). It is valid JSON.
type RunId = tuple[object, ...]

NAME_PATTERN = "k[0-9a-f]{12}"  # the letter keeps a spreadsheet from parsing a name as a number
# The parts that can be compared between releases, each with its description in messages.
GRAPH_PARTS = {
    "problem": "the cost graph or the initial weights",
    "data": "the data or their order",
    "metrics": "the metrics",
    "rule": "the rule",
}


@dataclass(frozen=True)
class CacheKey:
    """The digests of one result. An unknown digest, as in an imported result, is empty."""

    name: str = ""  # the digest of the other fields and the run's identifier
    problem: str = ""
    data: str = ""
    metrics: str = ""
    rule: str = ""
    code: str = ""  # this project's Python that runs during training
    release: str = ""  # the versions of this project, Python and the numerical libraries
    nonce: str = ""  # set if a part is uncacheable, so that no other command computes this key

    @classmethod
    def compute(cls, run: RunId, nonce: str = "", **parts: object) -> CacheKey:
        """Return the key of `run`. Each of the `parts` is a value or a graph.

        If a part is uncacheable, the key includes `nonce`, which defaults to a random one.
        """
        digests = {name: compute_digest(value) for name, value in parts.items()}
        is_uncacheable = any(part.is_uncacheable for part in digests.values())
        key = cls(
            **{name: part.text for name, part in digests.items()},
            release=", ".join(f"{name} {number}" for name, number in get_versions().items()),
            nonce=(nonce or uuid.uuid4().hex) if is_uncacheable else "",
        )
        return key.bind_to(run)

    def bind_to(self, run: RunId) -> CacheKey:
        """Return the key that `run` has with these digests."""
        return replace(self, name=compute_name(run, vars(self) | {"name": ""}))

    def list_changes(self, stored: CacheKey) -> list[str]:
        """Describe each known part that differs, except `code` across releases."""
        parts = dict(GRAPH_PARTS)
        if self.release == stored.release:
            parts["code"] = "the training code"
        new, old = vars(self), vars(stored)
        return [
            description
            for part, description in parts.items()
            if new[part] and old[part] and new[part] != old[part]
        ]

    def to_json(self) -> dict[str, str]:
        return {name: value for name, value in vars(self).items() if value}


def compute_name(*values: object) -> str:
    """Return a key's name for some JSON values."""
    return "k" + hashlib.sha256(json.dumps(values).encode()).hexdigest()[:12]


@functools.cache
def get_versions() -> dict[str, str]:
    libraries = ["symbolic-descent", "pytensor", "numba", "numpy", "scipy"]
    return {"python": platform.python_version()} | {name: version(name) for name in libraries}
