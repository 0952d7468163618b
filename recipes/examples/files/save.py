"""Saves five entries. With PROGRAM=faulty, it ignores a write that fails."""
import os
import sys

path = sys.argv[1]
with open(path + ".new", "wb", buffering=0) as new:
    for number in range(5):
        try:
            new.write(b"entry %d\n" % number)
        except OSError as error:
            if os.environ.get("PROGRAM") != "faulty":
                os.remove(path + ".new")
                sys.exit(f"cannot save {path}: {error.strerror}")
os.replace(path + ".new", path)
