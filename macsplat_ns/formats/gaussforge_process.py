"""A script that converts the .ply on standard input to the format in its argument, on standard output."""

import os
import sys

from gaussforge import GaussForge


def main() -> None:
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as output:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # gaussforge logs to standard output
        result = GaussForge().convert(sys.stdin.buffer.read(), "ply", sys.argv[1])
        if "error" in result:
            sys.exit(result["error"])
        output.write(result["data"])


if __name__ == "__main__":
    main()
