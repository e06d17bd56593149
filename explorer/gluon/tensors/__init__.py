"""The Tensor, where it lives, its indexing, and the tape that gives it gradients."""
