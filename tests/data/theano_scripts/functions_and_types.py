import cPickle
import numpy as np
import theano
import theano.tensor as T
from theano.compat.python2x import OrderedDict
from theano.sandbox import cuda
from theano.tensor.sharedvar import TensorSharedVariable
kinds = 'scalar vector matrix row col tensor3 tensor4'.split()
names = [t + kind for t in [''] + list('bilfd') for kind in kinds]
names += [t + kind for t in [''] + list('ilfd') for kind in 'scalars', 'vectors', 'matrices']
for name in names:
    v = getattr(T, name)(2)[1] if name.endswith('s') else getattr(T, name)()
    print name, v.dtype, v.broadcastable
print T.TensorType('int8', (True, False))().broadcastable, theano.__version__[:3]
print cuda.cuda_available, cuda.cuda_enabled, theano.config.device

a, b, c = T.dscalars('a', 'b', 'c')
count = theano.shared(0)
updates = theano.OrderedUpdates(OrderedDict([(count, count + 1)]))
f = theano.function([a, theano.Param(b, 2.), theano.Param(c, default=3., name='z')],
                    [theano.Out(a + 10 * b + 100 * c, borrow=True)], updates=updates,
                    mode=theano.Mode('py', None), name='f')
print f(1), f(1, z=5), f(b=0, a=0), f(1, 1, 1), count.get_value(), count.dtype
print theano.function([], mode=theano.compile.mode.get_default_mode(), updates={count: count * 2})()
print theano.function([theano.In(a, value=4.)], a + 1)()
x = T.fvector('x')
for value, options in [([.1], {}), (np.ones(1), {}), (np.ones(1), {'allow_input_downcast': True}),
                       ([1], {}), (1., {}), (np.ones(1, 'int8'), {})]:
    try:
        print theano.function([x], x * 2, **options)(value)
    except TypeError:
        print 'refused'
for v in count, a, T.constant(1), a + 1:
    print [isinstance(v, kind) for kind in theano.Constant, T.TensorConstant, T.TensorVariable], bool(v)
print isinstance(theano.shared(np.ones(1)), TensorSharedVariable), bool(T.gt(a, 0))
try:
    bool(a > 0)
except TypeError:
    print 'refused'
print theano.pp(a + b), theano.printing.pprint(a * b), 'a' in theano.printing.debugprint(a + b, file='str')
print theano.printing.Print('x is')(x).sum().eval({x: [1, 2]})
print cPickle.loads(cPickle.dumps(T.tanh, 2)) == T.tanh, T.tanh == T.nnet.sigmoid
g = cPickle.loads(cPickle.dumps(f, 2))
print g(1), count.get_value()
