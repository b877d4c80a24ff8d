"""`python -m kernelry`, which is the `kernelry` command."""

from kernelry.cli import main

if __name__ == "__main__":
    main()
