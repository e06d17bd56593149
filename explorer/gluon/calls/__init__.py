"""One call of an MXNet operator on tensors: its dtypes, its rewrites and its execution."""
