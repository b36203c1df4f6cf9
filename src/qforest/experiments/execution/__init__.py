"""Run calls in worker processes, locally or on a Dask cluster, and send the user's code to them."""
