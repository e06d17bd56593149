"""Reading models, checkpoints and input data into graphs and batches."""
