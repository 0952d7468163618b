"""The 3 a.m. flush, tested at any hour."""
import pathlib
import subprocess
import sys
import tempfile
import time
import unittest

FLUSHER = str(pathlib.Path(__file__).with_name("flusher.py"))


class Flush(unittest.TestCase):
    def test_the_cache_is_emptied_at_three(self) -> None:
        for day in ["2001-02-28", "2040-12-31"]:
            with tempfile.NamedTemporaryFile("w+") as cache:
                print("stale", file=cache, flush=True)
                before = time.time()
                command = ["time-machine", f"{day} 02:59:57", sys.executable, FLUSHER, cache.name]
                said = subprocess.check_output(command, text=True, timeout=60)
                self.assertEqual(said, f"flushed at {day} 03:00\n")
                self.assertEqual(pathlib.Path(cache.name).read_text(), "")
                # Only the flusher has travelled.
                self.assertTrue(2 < time.time() - before < 60)
