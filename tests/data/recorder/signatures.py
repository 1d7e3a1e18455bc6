"""Prints the parameters of each function in the table of names, as Theano 0.7.0 had them.

A line has a name and then its parameters in order, with their defaults and without `self`. The
methods of variables and of the random streams are included. An elementwise Op has no parameters of
its own, and is left out. The names come from standard input.
"""
import inspect
import sys

WITH_METHODS = 'TensorVariable', 'RandomStreams', 'MRG_RandomStreams'


def find(name):
    """Return the object of a dotted name, or None if only a later Theano had it."""
    module, _, last = name.rpartition('.')
    try:
        return getattr(__import__(module, fromlist=[last]), last, None)
    except ImportError:
        return None


def show(name, function):
    if inspect.isclass(function):
        function = function.__init__
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return
    names, rest, keywords, defaults = inspect.getargspec(function)
    for i, default in enumerate(reversed(defaults or ()), 1):
        is_plain = default is None or isinstance(default, (int, float, str))
        names[-i] += '=' + (repr(default) if is_plain else '...')
    if inspect.ismethod(function):
        names = names[1:]
    if rest:
        names.append('*' + rest)
    if keywords:
        names.append('**' + keywords)
    print ' '.join([name] + names)


def main(names):
    for name in names:
        found = find(name)
        show(name, found)
        if name.rpartition('.')[2] in WITH_METHODS:
            for method, function in inspect.getmembers(found, inspect.ismethod):
                if not method.startswith('_'):
                    show(name + '.' + method, function)


if __name__ == '__main__':
    main(sys.stdin.read().split())
