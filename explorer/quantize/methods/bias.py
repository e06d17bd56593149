"""Bias correction: taking away the mean shift that a weight's rounding gives each output."""

from dataclasses import replace

import numpy as np

from explorer.plan.calibration import BIAS
from explorer.quantize.problem import Candidate, Problem


def with_corrected_bias(problem: Problem, candidate: Candidate) -> Candidate:
    assert candidate.difference is not None
    device, mean = problem.device, problem.inputs.mean[..., None]
    shift = -device.download(device.matmul(candidate.difference, device.upload(mean)))[..., 0]
    return replace(candidate, methods=(*candidate.methods, BIAS), shift=shift)


def shifted(bias: np.ndarray, shift: np.ndarray, gain: float) -> np.ndarray:
    """Return a stored bias with a shift of the outputs added, in float32 or wider."""
    dtype = np.float64 if bias.dtype == np.float64 else np.float32
    return np.asarray(bias.astype(dtype) + (shift / gain).reshape(bias.shape), dtype)
