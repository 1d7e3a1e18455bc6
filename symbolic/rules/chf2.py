"""Simon Funk's second attempt at CHF, reconstructed from the description in his post."""

from typing import Annotated

from pytensor.tensor import TensorVariable

from symbolic.rules.ranges import Decay, NotNegative, SearchRange
from symbolic.updates import blocks
from symbolic.updates.blocks import Blocks, BlockUpdates, as_one_vector
from symbolic.updates.decorator import update_rule


@update_rule
@as_one_vector
def CHF2(
    cost: TensorVariable,
    x: Blocks,
    lr: Annotated[NotNegative, SearchRange(0.001, 10)] = 0.1,
    rn: Annotated[Decay, SearchRange(0.5, 0.98)] = 0.9,
) -> BlockUpdates:
    """Return updates that move z towards the Newton step, the solution of H·z = g, and x along z.

        z ← rn·z − lr·(H·z − g)
        x ← x − z

    Funk gives no code or hyperparameters, so this is a reconstruction. H·z − g is the gradient of
    ½·zᵀHz − gᵀz; without H·z, the rule would be plain momentum. CurveBall (Henriques, Ehrhardt,
    Albanie and Vedaldi, 2019) has the same idea, with a damped Gauss-Newton matrix for H.

    Args:
        cost: The scalar to minimize, or a list of its gradients.
        x: A shared variable or a list of them, treated as one vector.
        lr: The learning rate of z.
        rn: The decay of z, named as in CHF.
    """
    g = blocks.grad(cost=cost, wrt=x)

    z = blocks.shared(x.get_value() * 0.0, name="z")

    Hz = blocks.Rop(g, x, z)
    z_ = rn * z - lr * (Hz - g)

    return [
        (x, x - z_),
        (z, z_),
    ]
