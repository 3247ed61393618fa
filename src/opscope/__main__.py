"""Entry point of `python -m opscope`."""

from opscope.cli.main import main

if __name__ == "__main__":
    main()
