import base64, collections, inspect, itertools, string, subprocess, sys, tempfile, types
from collections import Mapping, OrderedDict
import numpy as np

print isinstance(OrderedDict(), Mapping), isinstance((), collections.Sequence)
print inspect.getargspec(lambda a, b=2, *c: a)[:], inspect.getargspec(lambda **k: k).keywords
print string.lowercase[:3], string.join(string.split('a b'), '-'), string.atoi('7')
print isinstance([], types.ListType), list(itertools.ifilterfalse(None, [0, 1]))
print base64.b64decode(base64.b64encode('one two')).split(' ')

print [np.cast[kind](2.5).dtype.name for kind in bool, np.uint16, 'f', np.float, 'int64']
print np.NINF, np.rank([[1]]), np.asfarray([1]).dtype, np.in1d([[1, 2]], [2]).tolist()
print np.cumproduct([2, 3]).tolist(), np.row_stack([1, 2]).shape, np.trapz([1, 2])

echo = [sys.executable, '-c', 'import sys; sys.stdout.write(sys.stdin.read())']
child = subprocess.Popen(echo, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
child.stdin.write('one\ntwo\nthree\n')
child.stdin.close()
print [child.stdout.readline()] + list(child.stdout), child.wait()
pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
print subprocess.Popen(echo, **pipes).communicate('a b')
print subprocess.Popen(echo, universal_newlines=True, **pipes).communicate('a b')
with tempfile.NamedTemporaryFile() as file:
    file.write('one two')
    file.seek(0)
    print subprocess.check_output(echo, stdin=file).split(' ')
