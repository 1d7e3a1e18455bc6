"""The table THEANO, which maps each supported Theano name to its implementation's qualified name.

It holds strings rather than objects, so that `descent diff` can read it without loading PyTensor.
"""

import difflib
import functools

_PACKAGE = __name__.rpartition(".")[0]
_CONFIG = f"{_PACKAGE}.config"
_FUNCTION = f"{_PACKAGE}.function"
_GRAPHS = f"{_PACKAGE}.graphs"
_NNET = f"{_PACKAGE}.nnet"
_SCALAR_OPS = f"{_PACKAGE}.scalar_ops"
_STREAMS = f"{_PACKAGE}.streams"
_TENSORS = f"{_PACKAGE}.tensors"

_TENSOR_TYPES = "scalar", "vector", "matrix", "row", "col", "tensor3", "tensor4"
_CONSTRUCTORS = " ".join(
    [f"{prefix}{name}" for prefix in ("", "b", "i", "l", "f", "d") for name in _TENSOR_TYPES]
    + [
        f"{prefix}{name}"
        for prefix in ("", "i", "l", "f", "d")
        for name in ("scalars", "vectors", "matrices")
    ]
)
_UNCHANGED_TENSOR_NAMES = """
    TensorConstant add all alloc and_ any arccos arccosh arcsin arcsinh arctan
    arctan2 arctanh argmax argmin as_tensor as_tensor_variable bitwise_not cast clip concatenate
    constant cos cosh diag diagonal dot eq erf erfc exp exp2 expm1 eye fill floor_div gammaln ge gt
    horizontal_stack identity_like inc_subtensor int_div invert isinf isnan join le log log1p lt max
    max_and_argmax maximum min minimum mod mul neg neq nonzero ones ones_like or_ outer pow prod ptp
    repeat reshape roll set_subtensor shape shape_padleft shape_padright sin sinh sort sqr sqrt
    square squeeze sub sum swapaxes switch take tan tanh tensordot tile transpose true_div
    vertical_stack where xor zeros zeros_like
"""
_EMULATED_TENSOR_NAMES = """
    TensorType arange argsort batched_dot ceil cumprod cumsum flatten floor iround log10 log2 mean
    patternbroadcast round split stack std trunc unbroadcast var
"""
_EMULATED_NNET_NAMES = (
    "binary_crossentropy categorical_crossentropy conv2d hard_sigmoid relu softmax"
)


def parse_aliases(names: str) -> dict[str, str]:
    """Parse space-separated `names`: `old=new` maps old to new, and a bare name maps to itself."""
    return {name.partition("=")[0]: name.rpartition("=")[2] for name in names.split()}


def _export(modules: str, source: str, names: str) -> dict[str, str]:
    """Map `names` in each of the space-separated Theano `modules` to those in module `source`."""
    return {
        f"{module}.{old}": f"{source}.{new}"
        for module in modules.split()
        for old, new in parse_aliases(names).items()
    }


_GRADIENT_MODULES = "theano theano.tensor theano.gradient"
_GRAPH_MODULES = "theano theano.gof theano.gof.graph theano.tensor"
_SCALAR_MODULES = "theano.scalar theano.scalar.basic"
_TENSOR_MODULES = "theano.tensor theano.tensor.basic"
_NNET_MODULES = "theano.tensor.nnet theano.tensor.nnet.nnet"
THEANO = {
    **_export("theano theano.compile", _FUNCTION, "function=Function Param"),
    **_export("theano theano.compile theano.compile.mode", _FUNCTION, "Mode"),
    **_export("theano theano.compile theano.compile.sharedvalue", _GRAPHS, "shared"),
    **_export("theano theano.scan_module", _GRAPHS, "clone scan map reduce foldl foldr"),
    **_export("theano", _CONFIG, "config __version__"),
    **_export("theano theano.compile theano.compile.io", _FUNCTION, "In"),
    **_export("theano theano.compile theano.compile.io", "pytensor", "Out"),
    **_export("theano theano.updates", _GRAPHS, "OrderedUpdates"),
    **_export("theano.scan_module", "pytensor.scan.utils", "until"),
    **_export(_SCALAR_MODULES, "pytensor.scalar", "upcast"),
    **_export(_SCALAR_MODULES, _SCALAR_OPS, "upcast_out upgrade_to_float"),
    **_export(_SCALAR_MODULES, _SCALAR_OPS, "same_out same_out_nocomplex=same_out"),
    **_export(_SCALAR_MODULES, _SCALAR_OPS, "ScalarOp UnaryScalarOp=ScalarOp"),
    **_export(_SCALAR_MODULES, _SCALAR_OPS, "BinaryScalarOp=ScalarOp"),
    **_export("theano.tensor theano.tensor.elemwise", _SCALAR_OPS, "Elemwise"),
    **_export("theano.ifelse", _GRAPHS, "ifelse"),
    **_export("theano.gof.graph", _GRAPHS, "inputs"),
    **_export(_GRAPH_MODULES, "pytensor.graph", "Variable Constant"),
    **_export("theano.compile theano.compile.sharedvalue", "pytensor.compile", "SharedVariable"),
    **_export("theano.tensor.sharedvar", "pytensor.tensor.sharedvar", "TensorSharedVariable"),
    **_export("theano.compile theano.compile.mode", _FUNCTION, "get_default_mode=Mode"),
    **_export("theano.sandbox.cuda", _CONFIG, "cuda_available cuda_enabled=cuda_available"),
    **_export("theano theano.printing", "pytensor.printing", "pp pprint"),
    **_export("theano.tensor", "pytensor.printing", "pprint"),
    **_export("theano.printing", "pytensor.printing", "Print debugprint"),
    **_export("theano.compat theano.compat.python2x", "collections", "OrderedDict"),
    **_export("theano", "numpy", "_asarray=asarray"),
    **_export("theano", "pytensor.tensor", "dot"),
    **_export(_GRADIENT_MODULES, _GRAPHS, "grad Rop Lop"),
    **_export("theano.tensor theano.gradient", "pytensor.gradient", "jacobian hessian"),
    **_export("theano.gradient", "pytensor.gradient", "disconnected_grad zero_grad grad_clip"),
    **_export("theano.tensor theano.gradient", "pytensor.gradient", "consider_constant=zero_grad"),
    **_export(_TENSOR_MODULES, "pytensor.tensor", _CONSTRUCTORS + _UNCHANGED_TENSOR_NAMES),
    **_export(_TENSOR_MODULES, "pytensor.tensor", "abs_=abs inv=reciprocal sgn=sign"),
    **_export(
        _TENSOR_MODULES, "pytensor.tensor", "bitwise_and=and_ bitwise_or=or_ bitwise_xor=xor"
    ),
    **_export(_TENSOR_MODULES, "pytensor.tensor", "addbroadcast=specify_broadcastable"),
    **_export(_TENSOR_MODULES, _TENSORS, _EMULATED_TENSOR_NAMES),
    **_export(_TENSOR_MODULES, _GRAPHS, "TensorVariable"),
    **_export("theano.tensor.extra_ops", "pytensor.tensor.extra_ops", "diff to_one_hot"),
    **_export("theano.tensor.extra_ops", "pytensor.tensor", "repeat squeeze"),
    **_export("theano.tensor.extra_ops", _TENSORS, "cumprod cumsum"),
    **_export("theano.tensor.nlinalg", "pytensor.tensor.linalg", "det matrix_inverse=inv"),
    **_export("theano.tensor.nlinalg", "pytensor.tensor", "trace"),
    **_export("theano.tensor.nlinalg", _TENSORS, "diag=main_diag"),
    **_export(_NNET_MODULES, "pytensor.tensor", "sigmoid softplus"),
    **_export(_NNET_MODULES, _NNET, _EMULATED_NNET_NAMES),
    **_export("theano.tensor.nnet.conv", _NNET, "conv2d"),
    **_export("theano.tensor.signal.downsample", _NNET, "max_pool_2d"),
    **_export("theano.tensor.signal.pool", _NNET, "pool_2d=max_pool_2d"),
    **_export("theano.sandbox.rng_mrg", "symbolic", "MRG_RandomStreams"),
    **_export("theano.tensor.shared_randomstreams", _STREAMS, "RandomStreams"),
}

# Theano's parameters, in order, for each PyTensor function with different names or positions.
# `old=new` is a renamed parameter, and `old=` is one that is ignored because it changed no value.
SIGNATURES = {
    **{f"pytensor.tensor.{name}": "name dtype" for name in _TENSOR_TYPES},
    "pytensor.tensor.dot": "a=l b=r",
    "pytensor.tensor.repeat": "x=a repeats axis",
    "pytensor.tensor.reshape": "x newshape ndim name=",
    "pytensor.tensor.tile": "x=A reps ndim=",
    "pytensor.tensor.trace": "X=a",
    "pytensor.printing.debugprint": "obj=graph_like depth print_type file ids=id_type stop_on_name",
}

# The hint for an unsupported name that has any of these components.
_HINTS = {
    ("cuda", "gpuarray"): "Scripts run on the CPU, so use the script's CPU code path.",
    ("Op", "Apply", "as_op"): "Write the computation with the functions of theano.tensor.",
    ("pydotprint",): "Use theano.printing.debugprint, which prints the graph as text.",
    ("sparse",): "Use dense matrices.",
    ("MonitorMode", "DebugMode", "ProfileMode", "nanguardmode"): "Remove the `mode` argument.",
}


@functools.cache
def list_members(module: str) -> list[str]:
    """Return the names in the Theano `module`, or an empty list if THEANO has no such module."""
    prefix = f"{module}."
    relative_names = (name.removeprefix(prefix) for name in THEANO if name.startswith(prefix))
    return sorted({name.partition(".")[0] for name in relative_names})


def format_unsupported_name(name: str) -> str:
    """Return the error message for a qualified `name` that is not in THEANO."""
    return f"{name} is not in the table of supported Theano names. {_suggest_fix(name)}"


def _suggest_fix(name: str) -> str:
    components = name.split(".")
    for keywords, hint in _HINTS.items():
        if not set(keywords).isdisjoint(components):
            return hint
    names_by_basename = {known.rpartition(".")[2]: known for known in reversed(THEANO)}
    if matches := difflib.get_close_matches(components[-1], names_by_basename, n=1, cutoff=0.75):
        return f"The closest supported name is {names_by_basename[matches[0]]}."
    return "Use a name that docs/theano.md supports, or import it from pytensor."
