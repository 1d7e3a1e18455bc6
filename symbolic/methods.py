"""The registry of built-in methods, by their command-line names."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from symbolic.rules.bop import Bop

# An entry gives a rule its `--method` name, exports it from `symbolic`, and adds it to the tests
# of every rule.
_IMPORT_PATHS = {
    "rmsprop": "rules.rmsprop:RMSprop",
    "chf": "rules.chf:CHF",
    "chf2": "rules.chf2:CHF2",
    "23mem": "rules.smorms3:mem23",
    "minimize": "full_batch.minimize:Minimize",
    "adam": "rules.adam:Adam",
    "adamw": "rules.adamw:AdamW",
    "smorms3": "rules.smorms3:SMORMS3",
    "sgd": "rules.sgd:SGD",
    "hf": "full_batch.hessian_free:HessianFree",
    "vsgd": "rules.vsgd:vSGD",
    "nofuss": "rules.nofuss:NoFuss",
    "muon": "rules.muon:Muon",
    "schedulefree": "rules.schedule_free:ScheduleFree",
    "prodigy": "rules.prodigy:Prodigy",
}
BUILT_IN: dict[str, Callable[..., Any]] = {
    name: resolve_name(f"symbolic.{import_path}") for name, import_path in _IMPORT_PATHS.items()
}
# With the rules that can't train real weights, and so need a representation, as in `bits+bop`.
ALL_RULES = BUILT_IN | {"bop": Bop}
# The short names of a representation with a rule.
ALIASES = {"bop": "bits+bop", "ste": "ste+adam"}
# On a Boolean program, these are the four methods of Jialin Lu's post.
BOOLEAN_ALIASES = {"relaxed": "relaxed+adam", "gumbel": "gumbel+adam"} | ALIASES
