import numpy as np
import theano
import theano.tensor as T
from theano.sandbox.rng_mrg import MRG_RandomStreams
for floatX, seed in ('float64', [0, 0, 2147483646, 2147462578, 0, 0]), ('float32', 2147462578):
    theano.config.floatX = floatX
    s = MRG_RandomStreams(seed)
    m, size = T.matrix(), T.lvector()
    draws = [s.uniform((6,)), s.uniform((13, 1)), s.uniform((400, 300)), s.uniform((m.shape[0], 3)),
             s.uniform((np.int32(20),)), s.uniform(size, ndim=2, nstreams=5),
             s.uniform((9,), dtype='float32'), s.binomial(m.shape, p=m, dtype=floatX),
             s.multinomial(pvals=m / 2), s.multinomial(pvals=m / 7, dtype='int8')]
    rounded = [s.normal((3, 5), avg=2., std=.5), s.normal(m.shape), s.normal((), dtype='float64')]
    f = theano.function([m, size], draws + rounded, allow_input_downcast=True)
    for rows in 4001, 3:
        values = f(np.arange(rows * 5).reshape(rows, 5) % 7 / 7., [rows, 2])
        for i, value in enumerate(values):
            weighted = np.mean(np.float64(value).ravel() * (1 + np.arange(value.size) % 11))
            digits = '%.11f %.11f' if i < len(draws) else '%.3f %.3f'
            print value.dtype, value.shape, digits % (value.flat[-1], weighted)
