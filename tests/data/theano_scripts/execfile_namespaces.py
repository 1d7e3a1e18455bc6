import os, tempfile
directory = tempfile.mkdtemp()

def write_part(name, source):
    path = os.path.join(directory, name)
    with open(path, "w") as part:
        part.write(source)
    return path

part = write_part("part.py", "half = n / 2\nprint 'half', half\n")
n = 7
settings, results = {"n": 9}, {}
execfile(part, settings)
execfile(part, {"n": 11}, results)
print settings["half"], results, "half" in globals()

def run_in_function(n):
    execfile(part)
    execfile(write_part("assign.py", "n = 0\n"))
    return n, locals()["half"]
print run_in_function(5), "half" in globals()

inner = write_part("inner.py", '"""A docstring."""\nprint(n / 2, type("a") is str, sep="|")\n')
execfile(write_part("outer.py", "from __future__ import division, print_function\nexecfile(inner)\n"))
execfile(write_part("graph.py", "import theano.tensor as T\nx = T.dscalar()\n"))
print n / 2, (x > 1).dtype

try:
    execfile(os.path.join(directory, "missing.py"))
except IOError:
    print "IOError"
