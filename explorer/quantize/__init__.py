"""Fitting a tensor to a quantised format: codes, scales, and the methods that choose them."""
