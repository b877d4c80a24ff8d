"""Training: one step, the settings, and a whole run in a folder."""
