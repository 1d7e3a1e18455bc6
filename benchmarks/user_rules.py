"""Two rules as a user would supply them: one in PyTensor, and one in Theano for a flat vector."""

from pathlib import Path

LION = """
def Lion(cost, params, lr=1e-4):
    updates = []
    for p, g in zip(params, pytensor.grad(cost, params)):
        m = pytensor.shared(p.get_value() * 0)
        updates += [(p, p - lr * pt.sign(0.9 * m + 0.1 * g)), (m, 0.99 * m + 0.01 * g)]
    return updates
"""

# The equations of Simon Funk's listing.
CHF_LISTING = """
def CHF(cost, x, lr=0.1):
    g = T.grad(cost, x)
    mem = theano.shared(100.0)
    mG, mG2, mHg = [theano.shared(0 * x.get_value()) for _ in range(3)]
    r = 1. / mem
    rn = 1. - r
    mG_ = mG * rn + g * r
    mG2_ = mG2 * rn + g ** 2 * r
    mHg_ = mHg * rn + T.Rop(g, x, mG_) * r
    gg = T.dot(mG_, mG_)
    l_ = gg / (abs(T.dot(mG_, mHg_)) + 1e-8)
    mem_ = 1. + mem * (1. - lr * gg / mG2_.sum())
    averages = [(mG, mG_ * rn), (mG2, mG2_ * rn), (mHg, mHg_ * rn)]
    return [(x, x - r * l_ * mG_), (mem, mem_)] + averages
"""


def prepare_spec(rule: str, directory: Path) -> str:
    """Return the `--method` SPEC of `rule`, and write its file into `directory` if it needs one."""
    if rule == "lion":
        (directory / "lion.py").write_text(f"import pytensor, pytensor.tensor as pt{LION}")
        return f"{directory}/lion.py:Lion"
    if rule == "listing":
        (directory / "listing.py").write_text(CHF_LISTING)
        return f"{directory}/listing.py:CHF"
    return rule
