"""Cache invalidation for networks, Boolean programs and scripts.

Each stored run is kept, restored, verified or superseded, by comparing its cache key with the
current one.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from reproductions.common.console import log_message, propagate_interrupt
from reproductions.methods.specs import Method, StoredMethodLoader
from reproductions.storage.cache_key import GRAPH_PARTS, CacheKey, RunId
from reproductions.storage.history import Header
from reproductions.storage.manifest import describe_differences
from reproductions.storage.runs import get_rows
from reproductions.storage.store import Entry, ResultStore

VERIFIED_EPOCHS = 2  # the second epoch starts from a state that was saved and restored


class HeaderBuilder(Protocol):
    """Computes the current cache keys of one command's runs."""

    def build_header(self, method: Method, run: RunId, epochs: int | None) -> Header | None:
        """Return the header of `run`, or None if this command's options can't apply `method`.

        `epochs`, the run's length, defaults to the requested one.
        """

    def compute_shared_key(self, run: RunId) -> CacheKey:
        """Return a key of `run` with only the parts that don't depend on its method."""


class Candidate(NamedTuple):
    """An entry that another release stored, and whose results must be verified."""

    entry: Entry
    method: Method
    header: Header  # the run's header under this release
    can_continue: bool  # if False, a successful verification only keeps the entry current

    @property
    def has_same_graphs(self) -> bool:
        stored = self.entry.header.key
        return stored.rule != "" and not self.header.key.list_changes(stored)


class Invalidator:
    """Supersedes or restores the entries of `store`, by the cache keys that `builder` computes.

    Call `check_run` for each run, verify the `candidates`, and then call `report_changes`.
    `methods` are the requested ones, and `label_index` is the index of a label in a `RunId`.
    If `builder` caches its headers, `rebuild_header` must compute a new one.
    """

    def __init__(
        self,
        store: ResultStore,
        builder: HeaderBuilder,
        methods: Sequence[Method],
        label_index: int = 0,
        rebuild_header: Callable[[Method, RunId, int | None], Header | None] | None = None,
    ) -> None:
        self._store = store
        self._builder = builder
        self._rebuild_header = rebuild_header or builder.build_header
        self._label_index = label_index
        self._is_sweep = store.manifest.kind == "sweep"  # or else a parity table
        self._loader = StoredMethodLoader(methods, any(method.is_boolean for method in methods))
        # The next two use dicts as ordered sets of labels. The first has one set for each reason.
        self._superseded: dict[str, dict[str, None]] = defaultdict(dict)
        self._restored: dict[str, None] = {}
        self._is_deterministic: dict[str, bool] = {}
        self.methods_by_rule = {method.name: method for method in methods}  # the loaded ones
        self.changed_rules: set[str] = set()  # those of the checked runs whose keys differ
        self.candidates: list[Candidate] = []

    def update_entries(
        self, requested: Sequence[RunId], verify_entry: Callable[[Candidate], bool]
    ) -> None:
        """Check every stored run, verify the candidates, and report the changes."""
        requested_runs = set(requested)
        for run in self._store.manifest.list_runs():
            self.check_run(run, run in requested_runs)
        self.verify_candidates(verify_entry)
        self.report_changes()

    def check_run(self, run: RunId, is_requested: bool) -> None:
        """Keep, restore or supersede the entry of `run`, or add it to `candidates`."""
        store, label = self._store, str(run[self._label_index])
        if not (versions := [entry for entry in store.list_versions(run) if entry.has_results]):
            return
        newest, settings = versions[0].header, store.manifest.settings or {}
        if differences := describe_differences(newest.settings or settings, settings):
            self.supersede_run(run, differences)  # a default was edited
        current = store.get_current_entry(run)
        is_current = versions[0] is current
        spec = newest.spec or ("" if self._is_sweep else label)  # an old table has no SPECs
        try:
            with propagate_interrupt():
                method = self._loader.load_method(label, spec)
                epochs = None if is_requested else newest.epochs
                header = self._builder.build_header(method, run, epochs) if method else None
                if method is None or header is None:
                    self._check_without_rule(run, newest.key)
                    return
        except Exception, SystemExit:  # a requested run reports the error when it starts
            self.changed_rules.add(get_rule_name(label))
            self.supersede_run(run, "its graph fails to build")
            return
        self.methods_by_rule.setdefault(method.name, method)
        if not (is_current and header.key == newest.key):
            self.changed_rules.add(method.name)

        if (entry := store.get_entry(header.key.name)) and entry.has_results:
            if entry is not current:
                self._restored[label] = None
            store.select_entry(header)
            if self._is_sweep:
                store.manifest.methods[label] = entry.header.hyperparameters
            return
        if not is_requested:  # omit those that an earlier command verified against this key
            versions = [e for e in versions if store.manifest.checked.get(e.name) != header.key]
        if entry := _find_continuable_entry(versions, current, method, header):
            self.candidates.append(Candidate(entry, method, header, can_continue=True))
        elif current in versions and not is_requested and header.key.release != newest.key.release:
            self.candidates.append(Candidate(versions[0], method, header, can_continue=False))
        elif current in versions and (is_requested or header.key.list_changes(newest.key)):
            self.supersede_run(run, self._explain_change(method, header, newest))

    def verify_candidates(self, verify_entry: Callable[[Candidate], bool]) -> None:
        """Verify each of `candidates` in turn, and store it under its new key if it continues."""
        store = self._store
        for candidate in self.pop_candidates():
            try:
                with propagate_interrupt():
                    is_verified = verify_entry(candidate)
            except Exception, SystemExit:
                is_verified = False
            self.record_verification(candidate, is_verified)
            entry, _, header, can_continue = candidate
            if is_verified and can_continue:
                checkpoint = store.read_checkpoint(entry)
                if checkpoint and not candidate.has_same_graphs:  # its layout may differ
                    checkpoint = checkpoint._replace(state={})
                store.replace_entry(entry, header, store.read_records(entry), checkpoint)

    def pop_candidates(self) -> list[Candidate]:
        """Return and clear `candidates`, each of which the caller must verify."""
        candidates, self.candidates = self.candidates, []
        if candidates:
            log_message(f"Verifying {len(candidates)} run(s) that another release stored.")
        return candidates

    def record_verification(self, candidate: Candidate, is_verified: bool) -> None:
        """Supersede the run unless `is_verified`. The caller moves an entry that continues."""
        entry, method, header, can_continue = candidate
        if not (is_verified and can_continue):
            self._store.manifest.checked[entry.name] = header.key
        if not is_verified:
            self.supersede_run(header.run, "this release gives different results")
        elif entry is not self._store.get_current_entry(header.run):
            self._restored[method.label] = None

    def supersede_run(self, run: RunId, reason: str) -> None:
        """Supersede the current entry of `run`, if it has results, and record the `reason`."""
        if (entry := self._store.get_current_entry(run)) and entry.has_results:
            self._store.supersede_run(run)
            self._superseded[reason][str(run[self._label_index])] = None

    def report_changes(self) -> None:
        """Log the labels of the runs that were superseded or restored since the last call."""
        reference = "descent plot --earlier" if self._is_sweep else "earlier/runs.csv"
        for reason, labels in self._superseded.items():
            log_message(f"Superseded, since {reason}: {', '.join(labels)}. See {reference}.")
        if names := ", ".join(self._restored):
            log_message(f"Restored superseded runs that have the current cache key: {names}.")
        self._superseded.clear()
        self._restored.clear()

    def _check_without_rule(self, run: RunId, stored: CacheKey) -> None:
        """Check a run whose rule can't be loaded, by the parts of its key that don't need it."""
        checked = self._store.manifest.checked
        key = self._builder.compute_shared_key(run)
        expected = stored if stored.release == key.release else checked.get(stored.name, stored)
        if expected.release != key.release:  # only later changes can be detected
            checked[stored.name] = key
        elif changes := key.list_changes(expected):
            self.supersede_run(run, f"{changes[0]} changed")

    def _explain_change(self, method: Method, header: Header, stored: Header) -> str:
        """Return the reason why the cache keys of `header` and `stored` differ."""
        if not (changes := header.key.list_changes(stored.key)):
            if header.key.nonce or stored.key.nonce:
                return "an Op may read a file or a clock, which makes it uncacheable"
            return "an older release stored it without a digest of the rule"
        if method.name not in self._is_deterministic:
            rebuilt = self._rebuild_header(method, header.run, header.epochs) or header
            self._is_deterministic[method.name] = not rebuilt.key.list_changes(header.key)
        if not self._is_deterministic[method.name]:
            return "its graph differs on each build, perhaps because of an unseeded generator"
        if changes[0] == GRAPH_PARTS["rule"] and method.uses_total_steps:
            return "the rule or the run's length changed"
        if header.key.release != stored.key.release:
            return f"the upgrade or an edit changed {changes[0]}"
        return f"{changes[0]} changed"


def _find_continuable_entry(
    versions: Sequence[Entry], current: Entry | None, method: Method, header: Header
) -> Entry | None:
    """Return the one of `versions` that gets the header's key if it is verified, if any."""
    # After an edit is undone, a superseded entry has the same graphs, and so comes first.
    for entry in sorted(versions, key=lambda e: bool(header.key.list_changes(e.header.key))):
        stored = entry.header.key
        if stored.release == header.key.release or stored.nonce or header.key.nonce:
            continue
        if method.is_boolean:  # if the graphs differ, every epoch is verified
            if entry is current or Candidate(entry, method, header, True).has_same_graphs:
                return entry
        elif (entry is current or stored.rule) and _are_first_epochs_enough(entry, method, header):
            return entry
    return None


def _are_first_epochs_enough(entry: Entry, method: Method, header: Header) -> bool:
    """Return whether verifying the entry's first epochs suffices to give it the header's key."""
    stored = entry.header.key
    epochs = [row["epoch"] for row in get_rows(entry) if row["status"] != "failed"]
    has_changed_default = not method.user_rule and any(
        header.hyperparameters.get(name, value) != value
        for name, value in entry.header.hyperparameters.items()
    )
    if 1 not in epochs or has_changed_default:
        return False
    if max(epochs) <= VERIFIED_EPOCHS:
        return True
    # Without a digest, an edit to the user's rule that acts after those epochs can't be ruled out.
    return not header.key.list_changes(stored) and bool(stored.rule or not method.user_rule)


def get_rule_name(label: str) -> str:
    """Return `label` without its hyperparameters."""
    return label.partition("[")[0]
