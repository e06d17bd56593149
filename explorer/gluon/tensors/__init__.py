"""A tensor's storage and device, assignment to it, and the tape that gives it gradients."""
