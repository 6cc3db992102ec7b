"""Running the function on one example, and every check of that run."""
