"""Playwright on the system's Chromium. With PROGRAM=faulty, the page miscounts."""
import os

import pytest
from playwright.sync_api import Page, expect

STEP = 2 if os.environ.get("PROGRAM") == "faulty" else 1
BASKET = f"""<h1>Basket</h1><output>0</output>
<button onclick="document.querySelector('output').value -= -{STEP}">Add</button>"""


@pytest.fixture(scope="session")
def browser_type_launch_args() -> dict[str, str]:
    return {"executable_path": "/usr/bin/chromium"}


def test_adding_counts_one(page: Page) -> None:
    page.set_content(BASKET)
    page.get_by_role("button", name="Add").click()
    expect(page.get_by_role("status")).to_have_text("1")
