import random
from random import shuffle
for seed in 0, -5, 2 ** 70, 1420070400.25, 'text', (1, 'a'):
    random.seed(seed)
    order = range(10)
    shuffle(order)
    print order, random.randint(1, 6), random.randrange(10, 1000, 7), random.choice('abcde'),
    print random.sample(xrange(1000), 3), random.sample(range(8), 6), hash(seed) % 1000
own = random.Random(7)
print own.randrange(100), own.random(), own.uniform(1, 2), own.gauss(0, 1), own.normalvariate(0, 1)
print own.expovariate(2), own.gammavariate(1, 2), own.betavariate(1, .5), own.triangular()
print own.lognormvariate(0, 1), own.paretovariate(2), own.weibullvariate(1, 2), own.getrandbits(20)
print own.vonmisesvariate(0, 1), own.gammavariate(3, 1)
