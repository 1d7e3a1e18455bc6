"""Turn a SPEC, a user's file or a Theano listing into a rule, and apply it to a problem."""
