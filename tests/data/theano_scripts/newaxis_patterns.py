import numpy as np, theano, theano.tensor as T
h, i = T.matrix(), T.lscalar()
column, row = h.sum(axis=1, keepdims=True), h.sum(axis=0, keepdims=True)
deep = h.dimshuffle(0, 1, 'x', 'x')
shared = theano.shared(np.ones((2, 1)), broadcastable=(False, True))
outputs = [
    column[:, None], column[None, :], column[:, None, :], column[:, :, None], column[1:, None],
    column[0, None], column[i, None], column[:], column[[1, 0]], row[None, :, :], row[:, None, :],
    deep[:, :, None], deep[:, None, :, :], deep[None, i, ::-1], h.sum(keepdims=True)[None],
    T.constant(np.ones((2, 1)))[:, np.newaxis], shared[:, None], h.reshape((6, 1))[:, None],
    T.grad((column[:, None] * h).sum(), h),
]
for value in theano.function([h, i], outputs)(np.arange(6.).reshape(2, 3), 1):
    print value.shape, value.ravel().tolist()
