#!/usr/bin/env python3
"""Prove that a run with these flags can work here, or say what is wrong."""

import sys

if __name__ == "__main__":
    try:
        from ppo_atari.cli import main
    except ImportError as error:
        (advice,) = getattr(error, "__notes__", ["run `make install`"])
        sys.exit(f"error: the benchmark cannot be imported ({error}): {advice}")
    main(["prepare", *sys.argv[1:]])
