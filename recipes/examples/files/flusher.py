"""Empties a cache file at 3 a.m., and then ends."""
import datetime
import pathlib
import sys
import threading

cache = pathlib.Path(sys.argv[1])
started = datetime.datetime.now()
due = started.replace(hour=3, minute=0, second=0, microsecond=0)
if due < started:
    due += datetime.timedelta(days=1)
stopped = threading.Event()
while datetime.datetime.now() < due:
    stopped.wait(0.05)
cache.write_text("")
print(f"flushed at {datetime.datetime.now():%F %H:%M}")
