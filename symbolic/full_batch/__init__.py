"""Full-batch methods with a line search: `Minimize` and `HessianFree`."""
