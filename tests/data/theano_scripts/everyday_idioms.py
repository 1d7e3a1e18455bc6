import array, copy, csv, sys
import numpy as np
import theano
import theano.tensor as T
from theano.sandbox.rng_mrg import MRG_RandomStreams
from theano.tensor.shared_randomstreams import RandomStreams
X, x, i = T.matrix(), T.vector(), T.lvector()
for streams in RandomStreams(1234), MRG_RandomStreams(1234):
    mask = streams.binomial((4,))
    for step, given in (lambda v: v * mask, []), (lambda v, m: v * m, [mask]):
        rows, updates = theano.scan(step, X, non_sequences=given)
        print theano.function([X], rows, updates=updates)(np.ones((3, 4))).tolist(), len(updates)
c = np.ones(3)
y = x * c
c += 1
print y.eval({x: np.ones(3)}), theano.scalar.upcast('int32', 'float32')
E = theano.shared(np.ones((5, 3)))
f = theano.function([i], [T.grad((E[i] ** 2).sum(), E), T.grad(E[:, i].sum() + E[0][i].sum(), E)])
print [g.sum() for g in f([1, 2]) + f([1])]
u = RandomStreams(1).uniform()
u.rng.get_value(borrow=True).seed(3)
w = theano.shared(0.)
f = theano.function([], u, updates=[(w, w + 1)])
print f(), copy.copy(f)(), w.get_value()

chosen = [v == 1 for v in [1, 0, 1]]
print np.array([10, 20, 30])[chosen]
table = np.loadtxt(['1,setosa', '2,virginica'], delimiter=',', dtype='S10')
print table[:, 1] == 'setosa', table[0, 1], table[1, 1] == 'virginica'
np.random.seed(0)
print np.random.multinomial(1, [0, .5, .5], 3).tolist(), np.random.rand()
print np.random.RandomState(1).multinomial(9, [.2, 0, .3, .5])
csv.writer(sys.stdout, lineterminator='\n').writerow([np.float64(1) / 3, 1 / 3.])
one = np.array([[2.5]])
print '%f %d %s' % (one, one, one), float(one), int(one), array.array('B', '\x01\xff').tolist()
order = [1, 3, 2]
order.sort(lambda a, b: b - a)
print order, sorted(order, cmp=cmp), sorted('aB', key=str.lower, reverse=True), np.asscalar(one)
