"""`python -m torchstray`."""

from torchstray.cli import main

if __name__ == "__main__":
    main(prog_name="torchstray")
