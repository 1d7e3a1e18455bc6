"""Graph utilities that the compiler, autodiff and the update rules share."""
