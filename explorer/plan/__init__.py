"""Precision and Plan as frozen data, with their patterns, their JSON and their code."""
