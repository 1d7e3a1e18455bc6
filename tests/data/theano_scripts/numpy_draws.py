import numpy as np
import theano
import theano.tensor as T
from theano.tensor.shared_randomstreams import RandomStreams
for floatX in 'float64', 'float32':
    theano.config.floatX = floatX
    s, p = RandomStreams(5), T.matrix()
    draws = [s.binomial(p=p), s.binomial(p.shape, p=p, dtype=floatX), s.binomial((40,), p=.3),
             s.binomial(p.shape, 9, p), s.uniform((2,), -1, 3), s.uniform(low=p, high=2),
             s.normal((3,), 1, .1), s.normal(), s.normal(p.shape, std=p + 1), s.poisson((4,), 3.),
             s.random_integers((5,), 2, 9), s.random_integers(), s.permutation(n=5),
             s.permutation((2,), 3), s.multinomial(n=4, pvals=p), s.multinomial((2,), 3)]
    f = theano.function([p], draws)
    for call in range(3):
        if call == 2:
            s.seed(8)
        for draw in f(np.array([[0, .25, .75], [.5, .5, 0], [0, 0, 1]], floatX)):
            print draw.dtype, draw.shape, ' '.join('%.6g' % v for v in draw.flat)
u = s.uniform((2,), dtype='float64')
held, fresh = theano.function([], u, no_default_updates=True), theano.function([], u)
generator = u.rng.get_value(borrow=True)
generator.seed(3)
u.rng.set_value(generator, borrow=True)
print held(), held(), fresh(), fresh()
walk, updates = theano.scan(lambda x: x + s.binomial(x.shape, p=.5), [], T.arange(3, dtype='int64'), n_steps=4)
f = theano.function([], walk[-1], updates=updates)
print f(), f()
