"""The CPU's loops, compiled by numba. Each is serial, and ``parallel`` runs them on all cores."""
