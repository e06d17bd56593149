"""The CPU's loops, compiled by numba. Each is serial, and ``threads`` spreads them over cores."""
