"""`theano.config`, initialized from .theanorc and THEANO_FLAGS."""

import configparser
import os
from types import SimpleNamespace
from typing import Any

import pytensor

from reproductions.theano07.errors import UnsupportedFeatureError

__version__ = "0.7.0"
cuda_available = False

# The defaults of the flags that affected only speed or messages. A script may set them freely.
_SETTABLE_FLAGS = {
    **dict.fromkeys(["profile", "profile_memory", "openmp", "force_device", "reoptimize"], False),
    **dict.fromkeys(["optimizer_excluding", "optimizer_including", "cxx", "base_compiledir"], ""),
    "mode": "Mode",
    "optimizer": "fast_run",
    "linker": "cvm",
    "allow_gc": True,
    "compute_test_value": "off",
    "exception_verbosity": "low",
    "warn_float64": "ignore",
    "on_opt_error": "warn",
    "on_unused_input": "raise",
}
# Setting a flag in one of these sections, such as `config.warn.round`, has no effect.
_IGNORED_SECTIONS = "blas cuda dnn gcc lib nvcc profiling scan traceback warn".split()  # noqa: SIM905
# These flags affected results, so only their defaults are accepted.
_FIXED_FLAGS = {"cast_policy": "custom", "int_division": "int"}


class _Config:
    """`floatX` is an alias of PyTensor's. `device` is the CPU, as when Theano found no GPU."""

    floatX = property(lambda _: pytensor.config.floatX)
    device = property(lambda _: "cpu")

    def __getattr__(self, name: str) -> Any:
        message = f"theano.config.{name} is not a supported flag. Remove it from the script."
        raise AttributeError(message) if name.startswith("__") else UnsupportedFeatureError(message)

    def __setattr__(self, name: str, value: object) -> None:
        current = getattr(self, name)
        if name == "floatX":
            if value not in ("float32", "float64"):
                raise UnsupportedFeatureError(
                    f"Theano's floatX is {value!r}; expected float32 or float64."
                )
            pytensor.config.floatX = value
        elif name in _FIXED_FLAGS and value != current:
            raise UnsupportedFeatureError(
                f"Theano's {name} is {value!r}, but only {current!r} is supported."
            )
        else:
            vars(self)[name] = value


config = _Config()


def reset_config(floatX: str | None) -> None:
    """Initialize `config` as `import theano` did. `floatX`, if given, overrides the user's flag."""
    vars(config).update(_SETTABLE_FLAGS | _FIXED_FLAGS)
    vars(config).update({name: SimpleNamespace() for name in _IGNORED_SECTIONS})
    flags = _read_rc_flags() | _read_environment_flags()
    if floatX:
        flags["floatX"] = floatX
    for name in ("floatX", "on_unused_input", *_FIXED_FLAGS):
        if name in flags:
            setattr(config, name, flags[name])


def _read_rc_flags() -> dict[str, str]:
    """Return the known flags in the [global] section of the user's .theanorc files."""
    paths = os.environ.get("THEANORC", "~/.theanorc").split(os.pathsep)
    if os.name == "nt" and "THEANORC" not in os.environ:
        paths.append("~/.theanorc.txt")
    parser = configparser.RawConfigParser(strict=False, inline_comment_prefixes=[";"])
    for path in map(os.path.expanduser, paths):
        try:
            parser.read(path, encoding="utf-8-sig")
        except (configparser.Error, UnicodeError) as error:
            raise UnsupportedFeatureError(
                f"{path} is not a valid Theano configuration file in UTF-8: {error}"
            ) from error
    names = [name for name in dir(config) if parser.has_option("global", name)]
    return {name: parser.get("global", name) for name in names}


def _read_environment_flags() -> dict[str, str]:
    assignments = [flag.partition("=") for flag in os.environ.get("THEANO_FLAGS", "").split(",")]
    return {name.strip(): value.strip() for name, _, value in assignments}
