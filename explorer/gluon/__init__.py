"""The Gluon-style Block engine, with autograd, the model zoo and MXNet's files."""
