"""`descent diff`: the comparison of Theano listings and scripts, as text and by execution."""
