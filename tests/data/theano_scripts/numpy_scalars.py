import numpy as np
np.seterr(all='ignore')
arrays = [np.array([1, 2], t) for t in 'bool uint8 int8 int32 int64 float32 float64'.split()]
scalars = [True, 3, -3, 200, 300, 10 ** 5, .1, 1e300, np.uint8(200), np.int32(3), np.int64(-3),
           np.float32(.1), np.float64(.1), np.array(.1, 'float32'), np.array(3)]
for a in arrays + scalars[8:]:
    print ' '.join(np.asarray(a * b).dtype.str[1:] for b in scalars), '|',
    print ' '.join(np.asarray(b + a).dtype.str[1:] for b in scalars), '|',
    print ' '.join(np.asarray(a / b).dtype.str[1:] for b in scalars[1:] if a.dtype != 'uint8')
w, root = np.ones(2, 'float32'), np.sqrt(3)
for result in [w / root, np.maximum(w, root), np.where(w > 0, w, root), np.clip(w, -root, root),
               np.divide(w, root), w.clip(-root, root), np.dot(w, root), np.floor(np.arange(2)),
               np.full(2, 1), np.ceil(3), w.sum() * 100.]:
    print result.dtype,
print
total, parts, labels = 0, {'a': 0}, np.full(300, 9, 'uint8')
total += w[0]
parts['a'] += labels[0]
labels += np.int64(1)
print total.dtype, parts["a"].dtype, labels.dtype, sum(labels), labels[0] * 100
print np.float32(.1) == .1, w * np.float32(.1) == np.float64(.1), isinstance(np.int64(1), int)
