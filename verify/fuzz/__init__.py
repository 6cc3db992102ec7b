"""Kernel checks. Nothing is imported here, so that declaring a kernel does not load torch."""
