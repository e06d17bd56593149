"""Running a graph under a plan: compiling, executing, caching, gradients and Dask."""
