"""The lazy forms of the functions, for Dask's arrays. The first call on one imports them."""
