"""Result records and their versioned JSON. Nothing here imports torch."""
