import numpy as np
import theano
import theano.tensor as T
from theano import scalar


class Scaled(scalar.BinaryScalarOp):
    def impl(self, x, scale):
        return scale if x > 0 else -scale

    def grad(self, (x, scale), (gz,)):
        return gz * (abs(x) < 1), gz * x


class Sign(scalar.ScalarOp):
    """It has the name of one of PyTensor's, and another meaning."""
    nin = 1

    def impl(self, x):
        return x / 2. + 1

    def grad(self, inputs, gradients):
        return gradients


m, s, n = T.fmatrix(), T.dvector(), T.ivector()
values = {m: np.float32([[.5, -2], [-.25, 0]]), s: [3, 4], n: [1, 2]}
scaled = T.Elemwise(Scaled(scalar.upcast_out))(m, s)
half, half_of_whole = [T.Elemwise(Sign(kind)) for kind in scalar.same_out, scalar.upgrade_to_float]
results = [scaled, half(m), half(m.sum()), half(m[:0]), half(m).shape, half_of_whole(n)]
results += T.grad((scaled ** 2).sum(), [m, s]) + [T.grad((half(s) ** 2).sum(), s)]
print half(m.dimshuffle(0, "x", 1)).broadcastable
for result in theano.function([m, s, n], results)(values[m], values[s], values[n]):
    print result.dtype, result.tolist()
