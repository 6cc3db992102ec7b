"""The CPU device against a real GPU: measuring its tables, and comparing its bits."""
