"""Update rules: functions from a cost and shared variables to `(shared, new value)` pairs.

As in Simon Funk's listing, a trailing underscore marks a new value: `m_` is the next value of `m`.
"""
