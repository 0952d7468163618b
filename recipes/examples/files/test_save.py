"""A program that must survive a full disk."""
import pathlib
import subprocess
import sys
import tempfile
import unittest

SAVE = str(pathlib.Path(__file__).with_name("save.py"))


class Save(unittest.TestCase):
    def test_a_full_disk_leaves_the_old_file(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            journal = pathlib.Path(folder, "journal")
            journal.write_text("old\n")
            fault = f"--call write --file {journal}.new --nth 3 --error ENOSPC".split()
            command = ["inject-fault", *fault, "--", sys.executable, SAVE, str(journal)]
            saved = subprocess.run(command, capture_output=True, text=True)
            self.assertEqual(journal.read_text(), "old\n", saved.stderr)
            self.assertEqual(saved.stderr, f"cannot save {journal}: No space left on device\n")
            self.assertEqual(saved.returncode, 1)
