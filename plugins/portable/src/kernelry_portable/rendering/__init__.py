"""Printing the IR as source text, by the tables of a dialect."""
