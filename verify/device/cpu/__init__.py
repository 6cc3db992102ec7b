"""The CPU device: Triton compiles for sm_90, and the PTX runs here, a warp at a time, with a GPU's bits."""
