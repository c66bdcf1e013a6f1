"""`simulate`, `explain` and `compare`: their parsing and presentation. The models are in C++."""
