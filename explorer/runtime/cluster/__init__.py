"""Running batches on the workers of a Dask cluster. Importing these modules imports Dask."""
