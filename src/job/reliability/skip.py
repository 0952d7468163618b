"""Skips the tests that Benchyard has in quarantine."""
import pytest
from _pytest.junitxml import mangle_test_address

QUARANTINED: "list[str]" = []


def pytest_collection_modifyitems(items: "list[pytest.Item]") -> None:
    for item in items:
        *suite, name = mangle_test_address(item.nodeid)
        if f"{'.'.join(suite)}::{name}" in QUARANTINED:
            item.add_marker(pytest.mark.skip(reason="in quarantine"))
