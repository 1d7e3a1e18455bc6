"""The lowering rules of all Ops that have kernels. Importing this package registers them."""

import symbolic.compiler.lowering.ops.arithmetic
import symbolic.compiler.lowering.ops.branches
import symbolic.compiler.lowering.ops.indexing
import symbolic.compiler.lowering.ops.random
import symbolic.compiler.lowering.ops.scans
import symbolic.compiler.lowering.ops.shapes  # noqa: F401
