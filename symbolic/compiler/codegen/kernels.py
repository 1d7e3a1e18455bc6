"""The calling convention of kernels: named arguments, which a plan passes as int64 words.

A kernel is a function `(argument_words, task_index, buffer_table)`. The runner calls it once for
each task of a kernel call, possibly from different threads.
"""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from symbolic.compiler.codegen.ir_builder import IRBuilder, Value
from symbolic.compiler.codegen.jit import compile_function


class KernelBuilder(IRBuilder):
    """Builds the code of one task of a kernel, and records the arguments that it declares."""

    def __init__(self, name: str) -> None:
        super().__init__(argument_count=3)
        self.name = name
        self._argument_words, self.task_index, self.buffer_table = self.arguments
        self.is_array: dict[str, bool] = {}  # by argument name, in the order of declaration
        self._word_count = 0

    def declare_integer(self, name: str) -> Value:
        """Declare an integer argument, and return its value."""
        self._register_argument(name, is_array=False)
        return self._load_next_word()

    def declare_array(self, name: str) -> Value:
        """Declare an array argument, and return its address.

        It is passed as two words: an index into the buffer table, and a byte offset.
        """
        self._register_argument(name, is_array=True)
        buffer_address = self.load(self.buffer_table + 8 * self._load_next_word())
        return buffer_address + self._load_next_word()

    def _register_argument(self, name: str, is_array: bool) -> None:
        if name in self.is_array:
            raise TypeError(f"The {self.name} kernel declares its argument {name!r} twice.")
        self.is_array[name] = is_array

    def _load_next_word(self) -> Value:
        word = self.load(self._argument_words + 8 * self._word_count)
        self._word_count += 1
        return word


class Kernel(NamedTuple):
    """A compiled kernel. `is_array` maps each argument's name to its kind, in calling order."""

    name: str
    address: int
    is_array: Mapping[str, bool]


def compile_kernel(build: Callable[..., KernelBuilder]) -> Callable[..., Kernel]:
    """Decorate a kernel generator, so that it returns the compiled kernel and caches it."""

    @functools.cache
    @functools.wraps(build)
    def build_and_compile(*parameters: Hashable) -> Kernel:
        builder = build(*parameters)
        return Kernel(builder.name, compile_function(builder), builder.is_array)

    return build_and_compile
