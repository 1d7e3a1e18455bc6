import sys
import numpy as np
for x in 1 / 3., 1e11, 1e16, np.float64(2) / 3, np.float32(.1), np.array(1 / 3.), np.array(.1, 'f'):
    print x, str(x), '%s %5s %.3f' % (x, x, x), '%s' % x, '%(x)s' % {'x': x}, map(str, [x]),
    print '{} {x}'.format(x, x=x)
print '{:>16} {:.3} {:.2%} {:e}'.format(*[1 / 3.] * 4), format(2 / 3.), [1 / 3.], [np.float64(.1)]
print 'a',
sys.stdout.write('b')
print 'c',
print
print 'd\t', 'e', '',
print 'f',
