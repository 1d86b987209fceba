"""Free functions that take graphs and give graphs."""
