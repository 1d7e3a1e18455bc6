"""Kernel calls, the schedule that lists them, and their encoding for the plan runner."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from symbolic.compiler.codegen.kernels import Kernel
from symbolic.compiler.lowering.views import Buffer, View


class KernelCall:
    """A call of `kernel`, divided into `task_count` tasks that threads can run in parallel.

    `arguments` must be exactly those that the kernel declares. `description` is for the profiler.
    """

    def __init__(
        self, kernel: Kernel, task_count: int, description: str, **arguments: int | View
    ) -> None:
        is_array = {name: isinstance(value, View) for name, value in arguments.items()}
        if is_array != kernel.is_array:
            names = sorted({name for name, _ in is_array.items() ^ kernel.is_array.items()})
            raise TypeError(
                f"The call of the {kernel.name} kernel has missing, extra or mistyped "
                f"arguments: {names}."
            )
        self.kernel = kernel
        self.task_count = task_count
        self.description = description
        self.arguments = {name: arguments[name] for name in kernel.is_array}
        self.is_parallel = task_count > 1
        self.repeat_count = 1  # the product of the enclosing loops' iteration counts
        self.extra_live_views: list[View] = []  # not arguments, but must stay allocated
        # For each output buffer, the input buffers that it could overwrite in place.
        self.inplace_candidates: dict[Buffer, list[Buffer]] = {}
        self.jump_target: KernelCall | None = None  # the `jump` argument resumes after that call

    @property
    def views(self) -> list[View]:
        """The views that are live during the call."""
        return [x for x in self.arguments.values() if isinstance(x, View)] + self.extra_live_views

    def encode(self) -> list[int]:
        """Return the call as int64 words. Every buffer must have been allocated.

        The words are the kernel's address, the task count, `is_parallel`, the number of argument
        words, and the argument words.
        """
        words: list[int] = []
        for argument in self.arguments.values():
            if isinstance(argument, View):
                assert argument.buffer.index is not None
                words += argument.buffer.index, argument.buffer.offset + argument.offset
            else:
                words.append(argument)
        return [self.kernel.address, self.task_count, self.is_parallel, len(words), *words]


def encode_calls(calls: Sequence[KernelCall]) -> list[int]:
    """Return `calls` as the int64 words of a plan's table, with the jumps resolved."""
    encodings = {call: call.encode() for call in calls}
    end_indices = dict(zip(calls, itertools.accumulate(map(len, encodings.values())), strict=True))
    for call in calls:
        if call.jump_target:
            call.arguments["jump"] = 8 * (end_indices[call.jump_target] - end_indices[call])
            encodings[call] = call.encode()
    return list(itertools.chain.from_iterable(encodings.values()))


@dataclass
class Schedule:
    """The kernel calls of a plan in execution order, and the tables that they refer to."""

    calls: list[KernelCall] = field(default_factory=list)
    # The nonzero masks computed so far, by the matmul operand that they describe.
    masks: dict[View, View] = field(default_factory=dict)
    # Each loop row's buffer, with its entry in the loop kernel's `row_table`.
    loop_rows: list[tuple[Buffer, np.ndarray]] = field(default_factory=list)
    # By check index. A check that fails stores its index and its error value in `error_report`.
    error_factories: list[Callable[[int], BaseException]] = field(default_factory=list)
    error_report: np.ndarray = field(default_factory=lambda: np.zeros(2, "int64"))
