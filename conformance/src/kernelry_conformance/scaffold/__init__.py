"""`kernelry new`: writes plugin packages that pass the kit as they are."""
