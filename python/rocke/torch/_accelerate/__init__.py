"""`accelerate`, which model.py defines. Most other files take one kind of module each."""
