"""Selects the stored runs of a sweep to check, by checksums of each rule's sources.

While those are unchanged, so are the runs' cache keys, and their graphs need not be rebuilt.
"""

import functools
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from reproductions.common.code_origin import get_source_file, is_user_file
from reproductions.storage.digest import compute_digest
from reproductions.storage.exports import compute_checksum
from reproductions.storage.manifest import Manifest
from reproductions.storage.python_code import compute_project_checksum
from reproductions.storage.runs import Run
from reproductions.sweep.builder import RunBuilder
from reproductions.sweep.invalidation import Invalidator, get_rule_name

# Checksums by absolute path, and under the names `release`, `project`, `problem` and `function`.
type Sources = dict[str, str]


class SourceTracker:
    """Keeps the `Sources` of each rule in `manifest`. It reads each file only once."""

    def __init__(self, manifest: Manifest, builder: RunBuilder, invalidator: Invalidator) -> None:
        self._manifest = manifest
        self._builder = builder
        self._invalidator = invalidator
        self._stored_runs = set(map(Run.from_id, manifest.list_runs()))
        stored_rules = [get_rule_name(run.method) for run in self._stored_runs]
        self._rules = sorted({*stored_rules, *invalidator.methods_by_rule})
        self._get_checksum = functools.cache(lambda file: compute_checksum(Path(file)))
        self._shared_sources = {"project": compute_project_checksum()}
        for file in _list_user_modules():
            self._shared_sources[file] = self._get_checksum(file)
        try:
            key = builder.compute_shared_key(Run("", "off", 0))
        except Exception:  # each run that needs the problem will report the error
            self._shared_sources.update(release="", problem="")
        else:
            problem = f"{key.problem} {key.data} {key.metrics}"
            self._shared_sources.update(release=key.release, problem=problem)

    def check_runs(self, requested: Sequence[Run]) -> None:
        """Check the `requested` runs, and any other whose rule's sources have changed."""
        changed_rules = self._invalidator.changed_rules  # it adds those with an untracked change
        changed_rules |= self._find_rules_with_changed_problem(requested)
        for rule in self._rules:
            if self._compute_sources(rule) != self._manifest.sources.get(rule):
                changed_rules.add(rule)
        for run in requested:
            self._invalidator.check_run(run, is_requested=True)
        for run in sorted(self._stored_runs - set(requested)):
            if get_rule_name(run.method) in changed_rules:
                self._invalidator.check_run(run, is_requested=False)

    def record_sources(self) -> None:
        """Record that every stored run has been checked against the current sources."""
        self._manifest.sources = {rule: self._compute_sources(rule) for rule in self._rules}

    def _compute_sources(self, rule_name: str) -> Sources:
        """Return the current checksums of the rule's recorded sources, and of any new ones."""
        recorded = self._manifest.sources.get(rule_name, {})
        method = self._invalidator.methods_by_rule.get(rule_name)
        sources = {
            name: self._get_checksum(name) if Path(name).is_absolute() else checksum
            for name, checksum in recorded.items()
        }
        if method and (rule := method.user_rule):
            for file in sorted(rule.source_files):
                sources[file] = self._get_checksum(file)
            if not rule.source_files:
                sources["function"] = compute_digest(rule.original).text
        return sources | self._shared_sources

    def _find_rules_with_changed_problem(self, requested: Sequence[Run]) -> set[str]:
        """Return the rules that have a stored run on a changed problem.

        Only the problems of the `requested` seeds are compared, since they are built anyway.
        """
        shared_keys = {}
        for run in {run._replace(method="") for run in requested}:
            with suppress(Exception):  # the requested runs will report the error
                shared_keys[run.dropout, run.seed] = self._builder.compute_shared_key(run)
        rules = set()
        for run_id, stored in self._manifest.keys.items():
            run = Run.from_id(run_id)
            key = shared_keys.get((run.dropout, run.seed))
            if key and key.release == stored.release and key.list_changes(stored):
                rules.add(get_rule_name(run.method))
        return rules


def _list_user_modules() -> list[str]:
    """Return the files of the user's imported modules, which may define the problem or a rule."""
    files = {get_source_file(module) or "" for module in list(sys.modules.values())}
    # Exclude most modules by their directory first, since `is_user_file` is slower.
    standard_library = str(Path(functools.__file__).parent)
    candidates = [
        file
        for file in files
        if file.endswith(".py") and "site-packages" not in file
        if not file.startswith(standard_library)
    ]
    return sorted(str(Path(file).absolute()) for file in candidates if is_user_file(file))
