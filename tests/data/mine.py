import pytensor
import pytensor.tensor as pt


class Base:
    rate = 0.1


class Settings(Base):
    pass


def Momentum(cost, params, decay=0.5):
    t = pytensor.shared(0, name="t")
    rate = Settings.rate * pt.switch(t < 50, 1, 0.25)
    updates = [(t, t + 1)]
    for p, g in zip(params, pytensor.grad(cost, params)):
        m = pytensor.shared(p.get_value() * 0, name="m")
        updates += [(m, decay * m + g), (p, p - rate * (decay * m + g))]
    return updates
