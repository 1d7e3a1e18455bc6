"""The compilers behind `fast_mode()` and `jax_mode()`. docs/compiler.md describes the design.

The fast mode works in three phases.

1. When `pytensor.function` is called:

       mode.py                     receives the graph from PyTensor, through linking.py
       rewrites/                   merges equal nodes and applies Theano's stabilisations
       runtime/partition.py        splits the graph into *segments*, whose nodes all have kernels,
                                   and fallback nodes, which run in Python
       runtime/program.py          generates a Python function that calls those in order, unless
                                   one segment is the whole graph

2. When a segment first sees new input shapes or strides, lowering/planner.py builds a *plan*, which
   is a list of kernel calls with all shapes and buffer offsets resolved:

       lowering/tracing.py, ops/   run the nodes on views, which are arrays with no memory
       lowering/recorder.py        records elementwise, matmul, check, loop and branch operations
       lowering/loops.py           hoists invariant code and matmuls out of scans
       lowering/fusion.py          fuses elementwise operations and reductions
       lowering/scheduler.py       lists the kernel calls, with jumps for loops and branches
       lowering/elementwise.py     select kernels and divide each call into parallel *tasks*
         and matmul.py
       codegen/                    emits each kernel as LLVM IR, compiles it and caches it on disk
       lowering/memory.py          allocates the temporary buffers in one workspace

3. On every call:

       mode.py                     tries the last plan, before PyTensor validates the arguments
       runtime/segment.py          otherwise looks up the plan
       runtime/plan.py             allocates the outputs and makes one native call
       codegen/runner.py           validates the inputs and runs the kernel calls, on the worker
                                   threads of codegen/thread_pool.py

A plan for `ifelse` is *speculative*: it assumes that both branches return the same shapes, and that
one with a fallback node isn't taken. If an assumption fails, the plan aborts before it updates any
state, and the segment runs again with the branch selected in Python.

runtime/profiler.py implements `describe_plan`. jax/ is the second back end, which shares rewrites/
and linking.py, and epochs.py runs a whole epoch on either back end. stencil.py is a separate small
compiler, on Numba, for the parity chain's loop. `symbolic.graph.internals` holds the private names
and memory layouts of other packages on which the compiler relies.
"""
