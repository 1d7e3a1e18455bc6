import re
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

DATA = Path(__file__).parents[1] / "data"
RECORDED_OUTPUTS = sorted(DATA.glob("theano_scripts/*.txt"))
SCRIPT = """
import numpy as np
import theano
from theano import tensor as T
from theano.sandbox.rng_mrg import MRG_RandomStreams
from load import mnist

stream = MRG_RandomStreams(7)
np.random.seed(0)

{rule}

images, test_images, labels, test_labels = mnist(ntrain=2000, ntest=500, onehot=True)
hidden = 64 / 2
x = theano.shared(np.random.randn(794 * hidden).astype(theano.config.floatX) / 20)
first, second = x[:784 * hidden].reshape((784, hidden)), x[784 * hidden:].reshape((hidden, 10))
X, Y = T.fmatrix(), T.fmatrix()

def network(keep):
    h = T.maximum(T.dot(X, first), 0.)
    if keep < 1:
        h *= stream.binomial(h.shape, p=keep, dtype=theano.config.floatX)
        h /= keep
    odds = T.exp(T.dot(h, second))  # Theano 0.7 had no Rop of its softmax's gradient
    return odds / odds.sum(axis=1, keepdims=True)

cost = T.mean(T.nnet.categorical_crossentropy(network(.9), Y))
train = theano.function([X, Y], cost, updates={updates}, allow_input_downcast=True)
predict = theano.function([X], T.argmax(network(1), axis=1), allow_input_downcast=True)
for epoch in xrange(8):
    costs = [train(images[i*50:i*50 + 50], labels[i*50:i*50 + 50]) for i in xrange(len(images)/50)]
    print np.mean(costs), np.mean(predict(test_images) == test_labels.argmax(axis=1))
"""


@pytest.mark.parametrize(
    ("rule", "updates", "dtype"),
    [("RMSprop", "RMSprop(cost, [x])", "float32"), ("CHF", "CHF(cost, x)", "float64")],
)
def test_tutorial_style_script(run, listings, rule, updates, dtype):
    script = SCRIPT.format(rule=listings[rule], updates=updates)
    result = run("theano", script, "--quick", "--dtype", dtype)
    assert result.exit_code == 0, result.output
    costs, accuracies = np.loadtxt(result.stdout.splitlines()).T
    if rule == "CHF":  # the cost spikes, as it did in Theano 0.7.0 with the post's listing
        assert_allclose(costs[[0, 1, 7]], [2.03083580706, 9.3490077739, 4.01840774366], rtol=1e-9)
    else:
        assert costs[-1] < costs[0] / 2
    assert accuracies[-1] > 0.6  # chance is 0.1


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("output_path", RECORDED_OUTPUTS, ids=lambda path: path.stem)
def test_output_matches_theano(run, output_path):
    result = run("theano", output_path.with_suffix(".py").read_bytes())
    assert result.stdout == output_path.read_text(encoding="utf-8"), result.stderr


def test_load_module(run):
    source = """
from load import mnist
a, b, c, d = mnist(30, 20)
print a.shape, b.shape, c.shape, d.shape, a.min(), a.max(), a.dtype
print (mnist(30, 20, onehot=False)[3] == d.argmax(1)).all()
"""
    expected = "(30, 784) (20, 784) (30, 10) (20, 10) 0.0 1.0 float64\nTrue\n"
    assert run("theano", source, "--quick").output == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("from theano.tensor.nnet import sofmax\nsofmax(1)", "is theano.tensor.nnet.softmax"),
        ("from theano.sandbox.cuda import dnn\nif dnn.available: pass", "on the CPU"),
        ("class Mine(theano.Op): pass\n", "Write the computation with"),
        ("try: T.fft.rfft(1)\nexcept: pass", "theano.tensor.fft.rfft is not in the table"),
        ("isinstance(1, theano.sparse.SparseVariable)", "Use dense matrices"),
        ("from theano.sparse import *", "Use dense matrices"),
        ("theano.config.cast_policy = 'numpy'", "only 'custom' is supported"),
        ("theano.config.floatx = 'float32'", "theano.config.floatx is not a supported flag"),
        ("v = T.ivector('v'); T.grad(T.sin(v).sum(), v)", "v, which has dtype int32"),
        ("theano.function([T.scalar('a')], on_unused_input='ignore')(b=1)", "its inputs: (a)"),
        ("T.shared_randomstreams.RandomStreams().choice((1,))", "distributions are uniform"),
    ],
    ids=range(11),
)
def test_unsupported_feature_raises_on_use(run, source, message):
    result = run("theano", f"import theano, theano.tensor as T, theano.sparse\nprint 1\n{source}")
    assert (result.exit_code, result.stdout) == (1, "1\n")
    assert message in result.stderr
    assert "script.py, line " in result.stderr


def test_hint_for_chf_with_parameter_list(run, listings):
    source = "import theano, theano.tensor as T\nw = theano.shared(1.)\nprint CHF(w * w, [w])"
    result = run("theano", listings["CHF"] + "\n" + source)
    assert result.exit_code == 1
    assert "requires all parameters in one" in result.stderr


@pytest.mark.parametrize(
    ("rc", "flags", "expected"),
    [
        (b"[global]\nfloatX = float32\ndevice = gpu\n[nvcc]\nfastmath = True\n", "", "float32"),
        (b"\xef\xbb\xbf[global]\r\nfloatx: float32 ; for speed\r\n", "", "float32"),
        (b"[global]\nfloatX = float32", "mode=FAST_RUN, floatX=float64", "float64"),
        (b"[global]\n#floatX = float32", "", "float64"),
        (b"[global]\nint_division = floatX", "", "int_division is 'floatX'"),
        (b"floatX = float32", "", "not a valid Theano configuration"),
        ("[global]\nfloatX = float32".encode("utf-16"), "", "not a valid Theano configuration"),
    ],
    ids=range(7),
)
def test_theanorc(run, monkeypatch, rc, flags, expected):
    Path(".theanorc").write_bytes(rc)
    monkeypatch.setenv("THEANO_FLAGS", flags)
    result = run("theano", "import theano\nprint theano.tensor.matrix().dtype")
    assert expected in result.output
    assert result.exit_code == (0 if expected.startswith("float") else 1)


def test_load_theano_pickles(run):
    source = """
import cPickle, sys, theano
with open(sys.argv[1], 'rb') as file:
    w, rate, same = cPickle.load(file)
theano.function([], updates=[(w, w * rate.astype('float32'))])()
print w.name, w.dtype, same.get_value().tolist()
"""
    result = run("theano", source, str(DATA / "theano07-shared.pkl"))
    assert result.output == "w float32 [[-0.125, 0.125, 0.375], [0.625, 0.875, 1.125]]\n"
    assert "loads only shared" in run("theano", source, str(DATA / "theano07-graph.pkl")).stderr


def test_installed_library_imports_theano(run, monkeypatch, tmp_path):
    package = tmp_path / "site-packages" / "legacy_library"
    package.mkdir(parents=True)
    monkeypatch.syspath_prepend(package.parent)
    (package / "__init__.py").write_text("")
    (package / "layers.py").write_text(
        "try: import theano.tensor as T\n"
        "except ImportError: raise ImportError('Install Theano.')\n"
        "import pkg_resources\n"
        "version = pkg_resources.get_distribution('six').version\n"
        "def count(x): return T.dot(x > 0, x > 0) if x else None"
    )
    source = (
        "import legacy_library.layers as L, theano.tensor as T\nprint L.count(T.ones(3)).eval()"
    )
    assert run("theano", source).output == "3\n"
    assert "legacy_library" not in sys.modules


def test_crossentropy_gradient_with_uint8_target(run):
    source = """
import theano.tensor as T
p, target = T.dscalar(), T.TensorType('uint8', ())()
print T.grad(T.nnet.binary_crossentropy(p, target), p).eval({p: .25, target: 1})
"""
    assert run("theano", source).output == "-4.0\n"  # the derivative of −log(p)


C_ONLY_OP_SCRIPT = """
import theano, theano.tensor as T
class Nearest(theano.scalar.UnaryScalarOp):
    def c_code(self, node, name, (x,), (z,), sub):
        return "%(z)s = round(%(x)s);" % locals()
    def grad(self, inputs, (gz,)):
        return gz,
nearest = T.Elemwise(Nearest(theano.scalar.same_out))
v = T.fvector()
results = theano.function([v], [nearest(v), T.grad((nearest(v) ** 2).sum(), v)])([.5, -1.25, .25])
print [(result.dtype.name, result.tolist()) for result in results]
"""


def test_suggested_replacement_for_c_only_op(run):
    result = run("theano", C_ONLY_OP_SCRIPT)
    assert result.exit_code == 1
    assert "Nearest has no impl" in result.stderr
    (line,) = re.findall("lambda x: .*", result.stderr)
    fixed_script = C_ONLY_OP_SCRIPT.replace("T.Elemwise(Nearest(theano.scalar.same_out))", line)
    expected = [("float32", [1.0, -1.0, 0.0]), ("float32", [2.0, -2.0, 0.0])]
    assert run("theano", fixed_script).output == f"{expected}\n"


@pytest.mark.parametrize(("old", "new"), [("return gz,", "return 2 * gz,"), (");", ") + 1;")])
def test_other_c_only_op_requires_impl(run, old, new):
    result = run("theano", C_ONLY_OP_SCRIPT.replace(old, new))
    assert result.exit_code == 1
    assert "def impl(self, x0): return" in result.stderr
