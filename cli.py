"""Runs lt-tuner from a checkout: `python cli.py --help`."""

from lt_tuner.commands import main

if __name__ == "__main__":
    main()
