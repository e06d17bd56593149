"""The Gluon-style Block engine, with autograd, the model zoo and MXNet's files.

Each part imports only those before it: mxnet, scope, state, tensors, calls, nd, parameters,
symbols, blocks, layers, zoo.
"""
