"""From a running model to the linear maps and ReLUs that it is made of."""
