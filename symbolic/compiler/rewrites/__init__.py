"""The graph rewrites of both back ends. `pipeline.py` lists them in the order of their passes.

decompositions.py   composite Ops into simpler ones
corrections.py      graphs of PyTensor's that are wrong at zeros or at an integer's minimum
stabilisations.py   logarithms and sums, such as log(1 + x) → log1p(x)
factors.py          products and quotients, such as x·y / x → y
distribution.py     factors moved inside linear Ops, where they cancel or are masked
scans.py            scans that store only their last steps
branches.py         lazy `ifelse`
patterns.py         pattern matching
static_values.py    the variables that depend only on shapes and constants
"""
