"""Plugs ridgeline into libraries of models."""
