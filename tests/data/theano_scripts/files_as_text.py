# coding: utf-8
import cPickle, csv, gzip, hashlib, json, struct
import numpy as np
with open('numbers', 'wb') as f:
    f.write(struct.pack('>i', 200) + 'né\r\n' + chr(255))
    f.write(np.arange(3, dtype='uint8').tostring())
with open('numbers', 'rb') as f:
    print struct.unpack('>i', f.read(4)), f.readline() == 'né\r\n', ord(f.read(1)),
    print np.fromstring(f.read(), 'uint8')
data = open('numbers').read()
print len(data), data[4], data[4:7], data[9] == '\xff' == b'\xff', len(data[4:7].decode('utf-8'))
print hashlib.md5(data).hexdigest(), np.frombuffer(data, 'uint8').sum(), len(u'é'), len('é')
with gzip.open('rows.gz', 'wb') as f:
    csv.writer(f).writerows([['a', 1], ['b', .5]])
print list(csv.reader(gzip.open('rows.gz'))), [line.split(',') for line in gzip.open('rows.gz')]
for mode in '', 'b':
    with open('saved', 'w' + mode) as f:
        np.save(f, np.arange(2.))
        cPickle.dump({'w': np.ones(1)}, f, -1)
        print >>f, 1 / 3., 'end'
    with open('saved', 'r' + mode) as f:
        print np.load(f), cPickle.load(f), f.read().split()
with open('saved', 'w') as f:
    json.dump([1, .5], f)
print json.load(open('saved')), len(open('numbers', 'rU').read())
with open('saved', 'w') as f:
    np.savetxt(f, [[1, 2]], '%d')
print np.loadtxt(open('saved')), cPickle.loads(cPickle.dumps('é'))
