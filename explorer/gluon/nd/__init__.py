"""The Tensor and ``explorer.nd``, which give users the operators of ``calls``."""
