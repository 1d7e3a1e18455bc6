"""JIT compilation of LLVM IR for Numba's target CPU, with a disk cache of object code."""

import contextlib
import functools
import hashlib
import os
import threading
import zlib
from pathlib import Path

import llvmlite.binding as llvm
import numba
import pytensor

from symbolic.compiler.codegen.ir_builder import IRBuilder
from symbolic.graph.internals import get_cpu_features

CPU_NAME = llvm.get_host_cpu_name() if numba.config.CPU_NAME is None else numba.config.CPU_NAME
CPU_FEATURES = get_cpu_features()
IS_X86 = llvm.get_process_triple().startswith("x86_64")
VECTOR_BYTES = 64 if "+avx512f" in CPU_FEATURES else 32 if "+avx" in CPU_FEATURES.split(",") else 16
VECTOR_REGISTER_COUNT = 16 if IS_X86 and VECTOR_BYTES < 64 else 32

_function_addresses: dict[str, int] = {}
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def compile_function(builder: IRBuilder) -> int:
    """Compile the function in `builder`, or load it from the cache, and return its address.

    The cache key is a hash of the IR, the target and LLVM's version.
    """
    ir = builder.get_ir()
    target = f"{CPU_NAME}{CPU_FEATURES}{llvm.get_process_triple()}{llvm.llvm_version_info}"
    name = "k" + hashlib.sha256(f"{ir}{target}".encode()).hexdigest()[:32]
    with _lock:
        if name not in _function_addresses:
            path = Path(pytensor.config.base_compiledir, "symbolic-descent", name)
            object_code = _read_cache_file(path)
            if not object_code:
                object_code = _compile_ir(ir.replace("@kernel(", f"@{name}("))
                _write_cache_file(path, object_code)
            engine = _get_engine()
            engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
            engine.finalize_object()
            _function_addresses[name] = engine.get_function_address(name)
        return _function_addresses[name]


def _create_target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    relocation = "static" if IS_X86 else "default"  # Numba's choice for LLVM's JIT
    return target.create_target_machine(CPU_NAME, CPU_FEATURES, reloc=relocation, jit=True)


# The engine takes ownership of its target machine, so the compiler needs a second one.
_get_target_machine = functools.cache(_create_target_machine)


@functools.cache
def _get_engine() -> llvm.ExecutionEngine:
    """Return the execution engine. It is never closed, since a thread may be running its code."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _create_target_machine())
    engine.close = lambda: None
    return engine


def _compile_ir(ir: str) -> bytes:
    """Optimise the LLVM module `ir`, and return its object code."""
    machine = _get_target_machine()
    module = llvm.parse_assembly(ir)
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    # The generators vectorise and unroll their loops, so three optimisation passes suffice.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine.emit_object(module)


def _read_cache_file(path: Path) -> bytes | None:
    """Return the object code in `path`, or None if the file is missing or corrupt.

    zlib's checksum detects corruption, which would otherwise crash the process.
    """
    with contextlib.suppress(OSError, zlib.error):
        return zlib.decompress(path.read_bytes())
    return None


def _write_cache_file(path: Path, object_code: bytes) -> None:
    with contextlib.suppress(OSError):  # an unwritable cache only costs compile time
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(zlib.compress(object_code))
