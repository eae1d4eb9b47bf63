"""Training passes with a backward pass of their own, which keeps bytes in place of floats."""
