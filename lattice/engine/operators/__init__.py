"""Torch operators: how they are registered, and what their arguments become in a trace."""
