# The post's network for one epoch, in Theano and Python 2. Its arguments are the rule and "on" or
# "off" for dropout. The test puts the two rules' listings above this text.
import sys
import numpy as np
import theano
import theano.tensor as T
from theano.sandbox.rng_mrg import MRG_RandomStreams
from load import mnist

rule, noisy = sys.argv[1], sys.argv[2] == 'on'
images, _, labels, _ = mnist()
np.random.seed(0)
streams = MRG_RandomStreams()
first = [0.01 * np.random.randn(*shape) for shape in (784, 625), (625, 625), (625, 10)]
if rule == 'chf':
    trained = theano.shared(np.concatenate([w.ravel() for w in first]))
    ends = np.cumsum([w.size for w in first]).tolist()
    layers = [trained[end - w.size:end].reshape(w.shape) for w, end in zip(first, ends)]
else:
    trained = layers = map(theano.shared, first)

X, Y = T.fmatrix(), T.fmatrix()
h = X
for w, keep in zip(layers, [.8, .5, .5]):
    if noisy:
        h = h * streams.binomial(h.shape, p=keep, dtype=theano.config.floatX) / keep
    logits = T.dot(h, w)
    h = T.maximum(logits, 0.)
odds = T.exp(logits - logits.max(axis=1, keepdims=True))
cost = T.nnet.categorical_crossentropy(odds / odds.sum(axis=1, keepdims=True), Y).mean()

updates = (CHF if rule == 'chf' else RMSprop)(cost, trained)
step = theano.function([X, Y], cost, updates=updates, allow_input_downcast=True)
for i in xrange(len(images) / 128):
    print '%.17g' % step(images[128 * i:][:128], labels[128 * i:][:128])
