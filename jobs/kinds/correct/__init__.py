"""`correct`: trains a residual head (A2C2) on a frozen policy."""
