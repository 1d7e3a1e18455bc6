import numpy as np
import theano
import theano.tensor as T
import theano.tensor.nlinalg
from theano.tensor.basic import bitwise_and, bitwise_or, bitwise_xor
from theano.tensor.nnet.conv import conv2d
from theano.tensor.shared_randomstreams import RandomStreams

m = T.matrix('m', 'float64')
whole = m.astype('int32')
results = [
    T.dot(b=m, a=m.T), T.repeat(x=m, repeats=2, axis=0), T.tile(x=m, reps=(1, 2), ndim=2),
    T.reshape(m, (4,), 1, 'flat'), T.nlinalg.trace(X=m), T.nlinalg.diag(x=m), T.cumsum(x=m, axis=1),
    T.stack([m[0], m[1]], [m[1], m[0]]), T.stack([m[0, 0], m[1, 1]]), T.stack((m,)),
    bitwise_and(whole, 6), bitwise_or(whole, 6), bitwise_xor(whole, 6),
    RandomStreams(1).binomial((6,), prob=.2), theano.clone(m + 1, {m: 2 * m}, True, True),
]
given = theano.Param(m, np.array([[1., 2], [3, 5]]), 'given', False, True)
f = theano.compile.function([given], results, None, None, None, False, False, 'f')
for result in f():
    print result.tolist()

image = T.dtensor4()
print conv2d(image, image, unroll_patch=True, verbose=0).eval({image: np.ones((1, 1, 2, 2))}).sum()
print 'm' in theano.printing.debugprint(obj=m + 1, file='str', ids='int'), T.pprint(m)
print theano.dot(l=m, r=m).ndim, T.Lop(m * m, m, m, [], disconnected_inputs="warn").ndim
print T.TensorVariable(m.type, name='made').name
a, b, c = T.dscalars('a', 'b', 'c')
print [v.name for v in theano.gof.graph.inputs([b * T.exp(a) + b, c * a])]
copy = theano.clone(m, share_inputs=False)
print copy is m, copy.name, theano.clone(m) is m
