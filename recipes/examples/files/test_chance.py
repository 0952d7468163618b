"""Statistical checks. Each fails a right program at most once in a million runs."""
import unittest

from scipy import stats

import chance

ALPHA = 1e-6


class Bloom(unittest.TestCase):
    def test_false_positives_stay_within_the_requirement(self) -> None:
        required, probes = 0.01, 20_000
        bloom = chance.BloomFilter(5000, required)
        for number in range(5000):
            bloom.add(f"present {number}")
        self.assertTrue(all(f"present {number}" in bloom for number in range(5000)))
        wrong = sum(f"absent {number}" in bloom for number in range(probes))
        test = stats.binomtest(wrong, probes, required, alternative="greater")
        self.assertGreater(test.pvalue, ALPHA, f"{wrong / probes:.1%} were false positives")


class Choice(unittest.TestCase):
    def test_choices_follow_their_weights(self) -> None:
        # Workers that share a seed repeat each other's luck, which multiplies chi-square by
        # their number. So it takes many workers, not many draws.
        weights = list(range(1, 21))
        choices = chance.choose(weights, workers=32, draws=1000)
        counts = [choices.count(index) for index in range(len(weights))]
        expected = [len(choices) * weight / sum(weights) for weight in weights]
        self.assertGreater(stats.chisquare(counts, expected).pvalue, ALPHA, counts)
