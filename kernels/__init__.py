"""Triton kernels, each declared with its torch reference. `triton-verify fuzz kernels` checks them all."""
