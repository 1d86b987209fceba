"""Lexicons, n-grams, and the LF-MMI graphs that are made from them."""
