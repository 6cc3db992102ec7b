"""ULP measurement of pointwise functions: libdevice's, Triton's own, and the user's."""
