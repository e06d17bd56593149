"""Fitting a plan to calibration data, and checking on other samples that this helps."""
