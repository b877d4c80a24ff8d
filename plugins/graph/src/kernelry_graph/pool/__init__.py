"""Serving one model to many callers."""
