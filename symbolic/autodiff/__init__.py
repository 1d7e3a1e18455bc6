"""Derivatives that PyTensor lacks or computes unstably: `Rop`, and diagonal curvature estimates.

`Rop` uses forward mode. The *tangent* of a variable is its directional derivative, and has the
variable's shape. None represents a tangent that is known to be zero.

    operators.py        `Rop` and `Lop`
    forward.py          the pushforward: traverses the stabilised graph and applies the rules
    tangent_rules.py    the tangent rule of each Op
    scan_channels.py    splits a scan into its channels, and builds a scan from channels
    curvature.py        `bbprop` and the diagonal of the empirical Fisher matrix
"""
