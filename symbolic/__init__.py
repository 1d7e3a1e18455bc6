"""Update rules, cost graphs and their compiler, in the style of Theano."""

from typing import Any

from symbolic.autodiff.curvature import bbprop
from symbolic.autodiff.operators import Rop
from symbolic.binary import Probabilities, anneal, binarize, gumbel_softmax
from symbolic.boolean_programs import parity_cost, parity_problem, parity_program
from symbolic.compiler.jax.mode import jax_mode
from symbolic.compiler.mode import fast_mode
from symbolic.compiler.runtime.profiler import describe_plan
from symbolic.full_batch.hessian_free import HessianFree
from symbolic.full_batch.minimize import Minimize, minimize
from symbolic.methods import BUILT_IN
from symbolic.ops.convolution import conv2d, max_pool_2d
from symbolic.ops.random.noise import Noise
from symbolic.ops.random.streams import MRG_RandomStreams
from symbolic.relaxation import BooleanProgram
from symbolic.rules.adam import Adam
from symbolic.rules.adamw import AdamW
from symbolic.rules.bop import Bop
from symbolic.rules.chf import CHF
from symbolic.rules.chf2 import CHF2
from symbolic.rules.rmsprop import RMSprop
from symbolic.rules.sgd import SGD
from symbolic.rules.smorms3 import SMORMS3, mem23
from symbolic.rules.vsgd import vSGD
from symbolic.updates.decorator import update_rule
from symbolic.updates.update_list import EvaluatedAt, use_answer

__all__ = [
    "CHF",
    "CHF2",
    "SGD",
    "SMORMS3",
    "Adam",
    "AdamW",
    "BooleanProgram",
    "Bop",
    "EvaluatedAt",
    "HessianFree",
    "MRG_RandomStreams",
    "Minimize",
    "Noise",
    "Probabilities",
    "RMSprop",
    "Rop",
    "anneal",
    "bbprop",
    "binarize",
    "conv2d",
    "describe_plan",
    "fast_mode",
    "gumbel_softmax",
    "jax_mode",
    "max_pool_2d",
    "mem23",
    "minimize",
    "parity_cost",
    "parity_problem",
    "parity_program",
    "update_rule",
    "use_answer",
    "vSGD",
]


def __getattr__(name: str) -> Any:
    """Return a method that is registered in `BUILT_IN` but not imported above."""
    for method in BUILT_IN.values():
        if method.__name__ == name:
            return method
    raise AttributeError(f"module 'symbolic' has no attribute {name!r}")
