"""Reruns and their cache, and the figures that come of them: drift, memory and findings."""
