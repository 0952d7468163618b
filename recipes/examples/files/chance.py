"""A Bloom filter and a weighted choice. With PROGRAM=faulty, each has a common mistake."""
import hashlib
import math
import multiprocessing
import os
import random

FAULTY = os.environ.get("PROGRAM") == "faulty"
generator = random.Random()


class BloomFilter:
    def __init__(self, capacity: int, false_positives: float) -> None:
        # A tenth more than the theory needs, so that chance doesn't take it past its promise.
        self.size = round(-1.1 * capacity * math.log(false_positives) / math.log(2) ** 2)
        self.hashes = round(self.size / capacity * math.log(2))
        self.bits: set[int] = set()

    def places(self, key: str) -> set[int]:
        salts = [0 if FAULTY else number for number in range(self.hashes)]
        digests = [hashlib.sha256(f"{salt} {key}".encode()).hexdigest() for salt in salts]
        return {int(digest, 16) % self.size for digest in digests}

    def add(self, key: str) -> None:
        self.bits |= self.places(key)

    def __contains__(self, key: str) -> bool:
        return self.places(key) <= self.bits


def work(weights: list[int], draws: int) -> list[int]:
    # A forked worker inherits the generator's state.
    if not FAULTY:
        generator.seed()
    return generator.choices(range(len(weights)), weights, k=draws)


def choose(weights: list[int], workers: int, draws: int) -> list[int]:
    """Each worker process makes so many draws."""
    with multiprocessing.get_context("fork").Pool(4, maxtasksperchild=1) as pool:
        batches = pool.starmap(work, [(weights, draws)] * workers, chunksize=1)
    return [choice for batch in batches for choice in batch]
