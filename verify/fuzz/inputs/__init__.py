"""The inputs that a contract allows, and the classes of shapes, layouts and values that examples come from."""
