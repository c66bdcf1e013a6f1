"""Other libraries' interfaces, over ridgeline's operations."""
