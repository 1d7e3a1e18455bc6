"""Kernel generators, which emit LLVM IR, and the JIT compiler and thread pool that run them."""
