"""Remakes the test data that comes from real Theano. ../README.md says how to run it."""
import argparse
import gzip
import imp
import io
import os
import re
import subprocess
import sys
import tempfile
from glob import glob

os.environ['THEANO_FLAGS'] = 'gcc.cxxflags=-fpermissive -w,blas.ldflags='

import numpy as np
import theano
import theano.tensor as T

DATA = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
SHAPES = (784, 8), (8, 12), (12, 10)


def printed(*command, **options):
    return subprocess.check_output((sys.executable,) + command, cwd=tempfile.mkdtemp(), **options)


def scripts(options):
    for record in sorted(glob(os.path.join(DATA, 'theano_scripts', '*.txt'))):
        text = printed(record[:-len('txt')] + 'py')
        with open(record, 'w') as file:
            file.write(text)


def expressions(options):
    # Unfused and unoptimised, the C modules are fewer and compile sooner.
    flags = 'gcc.cxxflags=-fpermissive -w -O0,blas.ldflags=,optimizer_excluding=fusion'
    script = os.path.join(DATA, 'recorder', 'expressions.py')
    text = printed(script, env=dict(os.environ, THEANO_FLAGS=flags))
    with gzip.GzipFile(os.path.join(DATA, 'theano07-expressions.jsonl.gz'), 'wb', mtime=0) as file:
        file.write(text)


def signatures(options):
    names = os.path.join(DATA, '..', '..', 'reproductions', 'theano07', 'theano', 'names.py')
    listing = 'import runpy, sys; print(*sorted(runpy.run_path(sys.argv[1])["THEANO"]))'
    table = subprocess.Popen(['python3', '-c', listing, names], stdout=subprocess.PIPE)
    text = printed(os.path.join(DATA, 'recorder', 'signatures.py'), stdin=table.stdout)
    with open(os.path.join(DATA, 'theano07-signatures.txt'), 'w') as file:
        file.write(text)


def pickles(options):
    import cPickle
    w = theano.shared(np.arange(6, dtype='float32').reshape(2, 3) - .5, name='w')
    rate, x = theano.shared(.25), T.vector()
    for variable in w, rate, x:
        variable.tag.trace = []  # it holds paths
    for name, value in ('shared', [w, rate, w]), ('graph', x):
        with open(os.path.join(DATA, 'theano07-%s.pkl' % name), 'wb') as file:
            cPickle.dump(value, file, 2)


def listings(options):
    """The text of the post's CHF, and of the tutorial's RMSprop, rectifier and softmax."""
    text = u'\n'.join(io.open(path, encoding='utf-8').read() for path in options.sources)
    return ''.join(
        re.search(r'(?m)^def %s\(.*\n(?:(?: .*)?\n)+' % name, text).group().encode('utf-8')
        for name in ('CHF', 'RMSprop', 'rectify', 'softmax'))


def trajectories(options):
    """From the starts, images and masks that the file already holds."""
    path = os.path.join(DATA, 'theano07.npz')
    stored, source = dict(np.load(path)), imp.new_module('source')
    vars(source).update(theano=theano, T=T)
    exec listings(options) in vars(source)
    for problem in 'banana', 'mlp', 'dropout':
        for method, lr in ('chf', .1), ('chf_lr1', 1.), ('rmsprop', None):
            x = theano.shared(stored['banana_x0' if problem == 'banana' else 'mlp_x0'])
            if problem == 'banana':
                cost, inputs = T.sqr(1 - x[0]) + 100 * T.sqr(x[1] - T.sqr(x[0])), []
                batches = [[]] * (30 if lr == 1 else 200)
            else:
                cost, inputs, batches = network(source, x, stored, problem == 'dropout')
            updates = source.CHF(cost, x, lr) if lr else source.RMSprop(cost, [x])
            step = theano.function(inputs, cost, updates=updates)
            costs, xs, mems = zip(*[
                (step(*batch), x.get_value(), updates[-1][0].get_value()) for batch in batches])
            found = {'cost': costs, 'x': xs, 'x_last': xs[-1], 'mem': mems}
            for quantity in found:
                key = '_'.join([problem, method, quantity])
                if key in stored:
                    stored[key] = np.array(found[quantity])
    np.savez_compressed(path, **stored)


def network(source, x, stored, dropout):
    h, Y = inputs = [T.matrix(), T.matrix()]
    columns, start = [stored['images'] / 255., np.eye(10)[stored['labels']]], 0
    for layer, (shape, keep) in enumerate(zip(SHAPES, [.8, .5, .5])):
        if dropout:
            inputs.append(T.matrix())
            columns.append(stored['keep%d' % layer] / keep)
            h = h * inputs[-1]
        logits = T.dot(h, x[start:start + shape[0] * shape[1]].reshape(shape))
        h, start = source.rectify(logits), start + shape[0] * shape[1]
    cost = T.nnet.categorical_crossentropy(source.softmax(logits), Y).mean()
    return cost, inputs, zip(*columns)


LOADER = """
import gzip, numpy as np
def idx(name, header):
    return np.frombuffer(gzip.open(%r + '/train-' + name + '-ubyte.gz').read()[header:], 'uint8')
def mnist():
    images = idx('images-idx3', 16).reshape(-1, 784) / 255.
    return images, None, np.eye(10)[idx('labels-idx1', 8)], None
"""


def epoch(options):
    folder = tempfile.mkdtemp()
    script = os.path.join(folder, 'one_epoch.py')
    with open(os.path.join(folder, 'load.py'), 'w') as file:
        file.write(LOADER % os.path.abspath(options.mnist))
    with open(script, 'w') as file:
        body = open(os.path.join(DATA, 'theano_scripts', 'one_epoch.py')).read()
        file.write('# coding: utf-8\n' + listings(options) + body)
    costs = {
        rule + suffix: np.array(printed(script, rule, switch).split(), float)
        for rule in ('rmsprop', 'chf') for suffix, switch in (('', 'off'), ('_dropout', 'on'))}
    np.savez_compressed(os.path.join(DATA, 'theano07-epoch.npz'), **costs)


JOBS = [scripts, expressions, signatures, pickles, trajectories, epoch]
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument('jobs', nargs='+', choices=[job.__name__ for job in JOBS])
parser.add_argument('--sources', nargs=2, metavar=('POST', '4_modern_net.py'))
parser.add_argument('--mnist', metavar='FOLDER')
options = parser.parse_args()
assert theano.__version__.startswith('0.7.0') and np.__version__ == '1.11.3'
for job in JOBS:
    if job.__name__ in options.jobs:
        job(options)
