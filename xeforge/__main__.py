"""Runs the command line, for `python -m xeforge`."""

from xeforge._cli.app import main

if __name__ == "__main__":
    main()
