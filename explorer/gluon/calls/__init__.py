"""One call of an MXNet operator on Tensors: its dtypes, its rewrites and its execution."""
