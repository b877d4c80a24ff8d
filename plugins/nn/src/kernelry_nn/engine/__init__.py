"""Generation for many requests at once, on one device."""
