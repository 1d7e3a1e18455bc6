"""The experiment of Simon Funk's "CHF loses to RMSprop" (2015), in one file.

The network, the order of this file and its symbols are those of example 4 of Alec Radford's
Theano-Tutorials. In float64, RMSprop and CHF give the costs that Theano 0.7 gave, with dropout too.
Copy this file anywhere, change a line, and run it with Python.
"""

from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph import ancestors
from pytensor.tensor import TensorVariable

import symbolic
from plots.style import figure
from reproductions.data import load
from reproductions.methods.adapter import adapt_rule  # noqa: F401
from symbolic.network import cross_entropy

# To run a Theano listing, such as the post's, paste it here and put adapt_rule(CHF) in RULES.
RULES = {"RMSprop": symbolic.RMSprop, "CHF": symbolic.CHF, "23mem": symbolic.mem23}  # or any rule
DROPOUT = False
EPOCHS = 100
DATA = load()  # downloads MNIST once; load(quick=True) is a sample, and load(PATH) a local copy
floatX = "float64"  # "float32" is about twice as fast

pytensor.config.floatX = floatX
np.random.seed(0)
srng = symbolic.MRG_RandomStreams()

# The data
trX, teX = (DATA.features(x).astype("float32") for x in (DATA.train_images, DATA.test_images))
trY, teY = (DATA.train_labels[:, None] == DATA.classes).astype("float32"), DATA.test_labels
X, Y = pt.fmatrices("X", "Y")

# The weights
w_h, w_h2, w_o = params = [
    pytensor.shared((0.01 * np.random.randn(inputs, outputs)).astype(floatX))
    for inputs, outputs in [(trX.shape[1], 625), (625, 625), (625, trY.shape[1])]
]


# The model
def dropout(h: TensorVariable, p: float) -> TensorVariable:
    """Zero each element with probability p, and scale the others to keep the mean."""
    return h * srng.binomial(h.shape, p=1 - p, dtype=floatX) / (1 - p) if p else h


def model(X: TensorVariable, p_drop_input: float, p_drop_hidden: float) -> TensorVariable:
    """Return the logits. Their softmax is the tutorial's py_x."""
    h = pt.maximum(dropout(X.astype(floatX), p_drop_input) @ w_h, 0)
    h2 = pt.maximum(dropout(h, p_drop_hidden) @ w_h2, 0)
    return dropout(h2, p_drop_hidden) @ w_o


# The cost, and the prediction
cost = cross_entropy(model(X, 0.2, 0.5) if DROPOUT else model(X, 0, 0), Y)
y_x = model(X, 0, 0).argmax(axis=1)

# The updates and the loop, for each rule: full batches of 128, in file order
predict = pytensor.function([X], y_x, mode=symbolic.fast_mode())
batches = [slice(end - 128, end) for end in range(128, len(trX) + 1, 128)]
initial_state = {v: v.get_value() for v in ancestors([cost]) if isinstance(v, SharedVariable)}
costs: dict[str, list] = {name: [] for name in RULES}
for name, rule in RULES.items():
    for variable, value in initial_state.items():  # the same weights and masks for every rule
        variable.set_value(value)
    updates = rule(cost, params)
    train = pytensor.function([X, Y], cost, updates=updates, mode=symbolic.fast_mode())
    for epoch in range(1, EPOCHS + 1):
        costs[name].append([train(trX[batch], trY[batch]) for batch in batches])
        mean, accuracy = np.mean(costs[name][-1]), np.mean(DATA.classes[predict(teX)] == teY)
        print(f"{name}, epoch {epoch}: cost {mean:.6g}, test accuracy {accuracy:.2%}", flush=True)

# The plot
with figure(Path("results/modern_net")) as fig:
    axes = fig.subplots()
    for name in RULES:
        axes.semilogy(range(1, EPOCHS + 1), np.mean(costs[name], axis=1), marker=".", label=name)
    title = f"{DATA.name}, {'with' if DROPOUT else 'without'} dropout"
    axes.set(title=title, xlabel="Epoch", ylabel="Training cost")
    axes.locator_params("x", integer=True)
    axes.legend()
print("Saved results/modern_net.png")
