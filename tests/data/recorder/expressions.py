# Prints each expression's dtype, value, gradient and Rop, as a line of JSON. The same file runs on
# Theano 0.7.0, to record them, and under `descent theano`, to be compared with the record.
# The arguments N and M choose every M-th expression from the N-th.
import json
import re
import sys
from collections import OrderedDict

import numpy as np
import theano
import theano.tensor as T
import theano.tensor.nlinalg
from theano.ifelse import ifelse
from theano.tensor.nnet import conv
from theano.tensor.signal import downsample

# Both have zeros, negatives and halves. They tie within rows and columns, and with each other.
X = [[0, 2.5, -1, 2.5], [-.5, 0, .5, 1], [0, -3, .5, 1.5]]
Y = [[0, 2.5, 2, -1], [1, 3, .5, 1], [2, -3, -2, .25]]
DIRECTION = (np.arange(400.) * 5 % 13 + 1) / 4
KINDS = 'float64', 'float32', 'int32', 'comparison', 'mixed'


def each(pattern, names):
    return [pattern.replace('@', name) for name in names.split()]


def lines(text):
    return text.strip().split('\n')


# x and y are the matrices, of each kind in turn. `a => b` means that only later releases had `a`,
# so Theano 0.7 runs `b`.
EXPRESSIONS = (
    each('T.@(x)', '''
        abs_ sgn inv neg sqr square sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin
        arccos arctan sinh cosh tanh arcsinh arccosh arctanh erf erfc ceil floor trunc round iround
        invert bitwise_not nnet.sigmoid nnet.softplus nnet.hard_sigmoid nnet.softmax transpose shape
        shape_padleft shape_padright flatten zeros_like ones_like identity_like sort argsort
        as_tensor_variable as_tensor diagonal''')
    + each('T.@(x, y)', '''
        add sub mul true_div maximum minimum arctan2 lt gt le ge eq neq and_ or_ xor fill
        stack horizontal_stack vertical_stack''')
    + each('T.@(x, y + 4)', 'int_div floor_div mod pow')
    + each('x @ y', '+ - * < <= > >= & | ^')
    + each('x @ (y + 4)', '/ // %')
    + each('x @ 2', '+ / // % ** <')
    + each('.1 @ x', '- * ** >=')
    + each('T.@(x)', 'sum prod mean var std max min argmax argmin any all cumsum')
    + each('T.@(x, axis=1)', 'sum prod mean var std max min argmax argmin any all cumsum ptp')
    + each('x.@(axis=0, keepdims=True)', 'sum mean var std max min argmax any all')
    + each('x.@()', 'round ravel copy zeros_like argsort sort nonzero_values')
    + lines('''
-x
~x
abs(x)
x ** 3
x ** .5
(y + 4) ** -1
x * np.float64(.1)
x * np.float32(.1)
x * np.int64(3)
x * 1000
x + np.array([True, False, True, True])
T.add(np.array([True, False]), np.array([True, True])) + x[0, 1]
np.array([0., 1, 2, 3]) < x
x * (y > 0) + (x > 0) * (y > 0)
(x > 0) - (x < 0)
T.isnan(T.log(x)) + T.isinf(T.log(x))
T.gammaln(y + 4)
T.maximum(0., x)
T.maximum(x, 0)
T.minimum(1, x)
T.maximum(x, x)
T.switch(x, y, x)
T.where(x > 0, x, .1 * x)
T.clip(x, 0, 1)
x.clip(y, y + 1)
T.round(x, 'half_to_even')
T.cast(x, 'int32')
x.astype('float32')
T.mean(x, dtype='float32')
T.mean(x, 0, None, False, True)
T.sum(x, 0, 'float64')
T.var(x, 1, True)
T.std(x, 1, True)
x.var(1, True)
x.max(axis=(0, 1))
x.max(axis=-1)
T.max_and_argmax(x, 1)[0]
T.max_and_argmax(x, 0)[1]
T.cumprod(y + 4, 1)
x.norm(2)
x.norm(1, axis=0)
x.size
x[0].size
x.T
x.dimshuffle(1, 'x', 0)
x.reshape((2, -1))
x.reshape(y.T.shape, 2)
T.reshape(x, (6, 2))
T.flatten(x.reshape((3, 2, 2)), outdim=2)
x.reshape((3, 2, 2)).flatten(2)
T.swapaxes(x, 0, 1)
T.squeeze(x.dimshuffle('x', 0, 1))
x[:1].squeeze()
x[1:, ::-2]
x[-1]
x[[2, 0, 2]]
x[:, [1, 1]]
x[T.arange(3), [3, 0, 0]]
x[x[0] > 0]
x[np.array([True, False, True])]
x[(x > 0).nonzero()]
T.nonzero(x)[1]
T.take(x, [1, 1], axis=1)
T.set_subtensor(x[1], y[0])
T.inc_subtensor(x[:, 1:3], y[:, :2])
T.inc_subtensor(x[[0, 0]], y[:2])
T.set_subtensor(x[T.arange(3), [1, 1, 2]], 1)
T.addbroadcast(x[:1], 0) + y
T.patternbroadcast(x[:1], (True, False)) * y
T.unbroadcast(x.dimshuffle('x', 0, 1), 0)
T.concatenate([x, y > 0], axis=1)
T.join(0, x, y)
T.stack(x[0, 0], 1)
T.stack([x, y], axis=1) => T.stack(x, y).dimshuffle(1, 0, 2)
T.split(x, [1, 3], 2, axis=1)[1]
T.tile(x, (2, 1))
T.repeat(x, 2, axis=1)
x.repeat(2)
T.roll(x, 1, axis=1)
T.roll(x, 1)
T.diag(x[0])
T.diag(x[:, :3])
T.eye(3, 4, 1) * x
T.alloc(x[0], 2, 4)
T.alloc(0., 2) + x[0, 0]
T.zeros((2, 4)) + x[0]
T.ones(x.shape, 'int8') + x
T.ones_like(x, 'float32')
T.arange(x.shape[1])
T.arange(4) * x
T.arange(126, 130) + x
T.cumsum(T.tile(x, (30, 1)))[-1]
T.arange(0, 1, .25) * x
T.constant(.1) * x
T.constant(3) * x
T.constant([1, 2, 3, 4], 'c', 1, 'int8') * x
T.dot(x, y.T)
T.dot(x[0], y[0])
x.dot(y[0])
theano.dot(x[:, 0], y)
T.dot(x[0, 1], y)
T.dot(x.reshape((3, 2, 2)), y.reshape((2, 2, 3)))
T.outer(x[0], y[0])
T.tensordot(x, y)
T.tensordot(x, y, [[0], [0]])
T.batched_dot(x.reshape((3, 2, 2)), y.reshape((3, 2, 2)))
T.nlinalg.matrix_inverse(y[:, :3] * 1.)
T.nlinalg.det(y[:, :3] * 1.)
T.nlinalg.trace(x[:, :3])
T.extra_ops.to_one_hot(T.argmax(x, 1), 4)
T.extra_ops.repeat(x, 2, 0)
T.extra_ops.cumsum(x, 0)
T.extra_ops.diff(x[0])
T.nnet.softmax(x[0])
T.nnet.relu(x) => .5 * (x + abs(x))
T.nnet.relu(x, .25) => .625 * x + .375 * abs(x)
T.nnet.categorical_crossentropy(T.nnet.softmax(x * 1.), y)
T.nnet.categorical_crossentropy(T.nnet.softmax(x * 1.), T.argmax(y, 1))
T.nnet.categorical_crossentropy(T.nnet.softmax(x * 400.), T.argmax(y, 1))
T.nnet.binary_crossentropy(T.nnet.sigmoid(x), y)
T.nnet.binary_crossentropy(T.nnet.sigmoid(x * 400.), y > 0)
T.nnet.binary_crossentropy(T.nnet.sigmoid(x), T.cast(y > 0, 'uint8'))
-T.mean(T.log(T.nnet.softmax(x * 400.))[T.arange(y.shape[0]), T.argmax(y, 1)])
T.log(1 + T.exp(x * 400.))
T.log(T.nnet.sigmoid(x * 400.))
1 / (1 + T.exp(-x * 400.))
conv.conv2d(image(x), image(y[:2, :2]))
conv.conv2d(image(x), image(y[:2, :3]), (1, 1, 3, 4), (1, 1, 2, 3), 'full')
T.nnet.conv2d(image(x), image(y[:1, :2]), (1, 1, 3, 4), (1, 1, 1, 2), subsample=(2, 2))
conv.conv2d(x.reshape((1, 2, 3, 2)), y.reshape((3, 2, 2, 1)))
T.nnet.conv2d(image(x), image(y[:2]), filter_flip=False) => conv.conv2d(image(x), image(y[1::-1, ::-1]))
downsample.max_pool_2d(x, (2, 2))
downsample.max_pool_2d(image(x), (1, 4))
downsample.max_pool_2d(image(x), (3, 1), True, (1, 1))
T.min(x, 0) + T.max(x.reshape((3, 1, 4)), 0)
T.max(x[0])
downsample.max_pool_2d(image(x), (2, 3), True)
downsample.max_pool_2d(image(x), (2, 2), True, (1, 1))
downsample.max_pool_2d(image(x), (2, 3), False, (1, 2))
downsample.max_pool_2d(image(x), (1, 1), False, (2, 3))
downsample.max_pool_2d(image(x), (2, 2), True, (2, 1), (1, 1))
T.signal.pool.pool_2d(image(x), (2, 2), True) => downsample.max_pool_2d(image(x), (2, 2), True)
ifelse(x[0, 1] > 0, x, y)
ifelse(x[0, 0], [x, x], [y, x * y])[1]
theano.clone(x * y, {y: x + x})
theano.scan(lambda a, h: h * a + a, x, y[0])[0]
theano.scan(lambda a, h, w: T.tanh(T.dot(h, w) + a), x[:, :3] * 1., y[0, :3] * 1., y[:, 1:])[0]
theano.scan(lambda a, h: T.maximum(a, h), x, y[0], go_backwards=True)[0][-1]
theano.scan(lambda a, b: a * b, dict(input=x, taps=[-1, 0]))[0]
theano.scan(lambda a, b: a * b - a, outputs_info=dict(initial=y[1:], taps=[-2, -1]), n_steps=3)[0]
theano.scan(lambda a, h: h * a + a, x, y[0], truncate_gradient=2)[0][-1]
theano.scan(lambda h: (h + h, theano.scan_module.until(h > 3)), [], x[0, 1], n_steps=9)[0]
theano.map(lambda a: a > 0, x)[0]
theano.reduce(lambda a, h: h * a, x, y[1])[0]
theano.foldl(lambda a, h: a - h, x, y[1])[0]
theano.foldr(lambda a, h: a * h - h, x, y[1])[0]
theano.grad((x ** 3 * y).sum(), x)
T.grad((x * x * y).sum(), x, consider_constant=[y])
T.grad(None, x, known_grads={T.sqr(x): y})
T.grad(T.maximum(x, y).sum() + T.sqr(x).max(), x)
T.Rop(x * x * y, x, y)
T.Rop([x * y, -(x * y), x + y], [x, y], [y, x])[1]
T.Lop(x * x * y, x, y)
T.jacobian(x[0] * x[1], x)
theano.gradient.hessian(*cubed(x[0]))
x * theano.gradient.consider_constant(x)
x * theano.gradient.zero_grad(x)
x * theano.gradient.disconnected_grad(x)
theano.gradient.grad_clip(x, -1, 1) * y
x * T.grad(*logarithms(theano.shared(3)))
x * theano.shared(.1)
x * theano.shared(3)
x * theano.shared(np.ones((1, 4), 'float32'), broadcastable=(True, False))
x * theano._asarray(.1, theano.config.floatX)
'''))


def image(matrix):
    return T.unbroadcast(matrix.dimshuffle('x', 'x', 0, 1), 0, 1)


def cubed(vector):
    return (vector ** 3).sum(), vector


def logarithms(scalar):
    return T.log2(scalar) + T.log10(scalar) * scalar, scalar


def shaped_like(variable, start=0):
    numbers = theano.shared(DIRECTION[start:].astype(theano.config.floatX))
    return numbers[:variable.size].reshape(variable.shape, variable.ndim)


def attempt(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return type(error).__name__


def graphs(expression, kind):
    theano.config.floatX = 'float32' if kind == 'float32' else 'float64'
    x, y = wrt = [theano.shared(np.array(a, theano.config.floatX)) for a in X, Y]
    if kind == 'int32':
        x, y = x.astype(kind), y.astype(kind)
    elif kind == 'comparison':
        x, y = x > 0, y > 0
    elif kind == 'mixed':
        x, y = x.astype('int16'), y.astype('float32')
    value = attempt(lambda x, y: eval(expression), x, y)
    if isinstance(value, str):
        return {'value': value}
    cost = (value * shaped_like(value)).sum()
    return {
        'value': [value],
        'gradient': attempt(T.grad, cost, wrt, None, 'ignore'),
        'Rop': attempt(lambda: [T.Rop(value, wrt, map(shaped_like, wrt, [3, 7]))]),
    }


def evaluated(outputs):
    return [[v.dtype, value.tolist()] for v, value in zip(outputs, theano.function([], outputs)())]


def results(expression):
    """A list for each kind and quantity, or else the name of the error."""
    is_derivative = re.search(r'(\.grad|op|jacobian|hessian)\(', expression)
    kinds = KINDS[:2] if is_derivative else KINDS  # descent differentiates by no integer array
    found = OrderedDict(
        (kind + ' ' + quantity, outputs)
        for kind in kinds for quantity, outputs in sorted(graphs(expression, kind).items()))
    built = [key for key in found if isinstance(found[key], list)]
    together = attempt(evaluated, [v for key in built for v in found[key]])
    for key in built:
        if isinstance(together, str):
            found[key] = attempt(evaluated, found[key])
        else:
            found[key] = [together.pop(0) for _ in found[key]]
    return found


first, step = map(int, sys.argv[1:] or [0, 1])
for expression in EXPRESSIONS[first::step]:
    chosen = expression.split(' => ')[-1 if sys.version_info[0] == 2 else 0]
    print json.dumps([expression, results(chosen)], separators=',:')
    sys.stdout.flush()
