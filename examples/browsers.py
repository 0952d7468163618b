"""browsers.py URL [SESSIONS]: Selenium's own client, in sessions that are all open at once."""
import concurrent.futures
import sys
import tempfile
import threading

from selenium import webdriver
from selenium.webdriver.common.by import By

SESSIONS = int(sys.argv[2]) if len(sys.argv) > 2 else 6
PAGE = """data:text/html,<input id=file type=file
    onchange="this.files[0].text().then(text => document.body.innerHTML = `<p id=got>${text}`)">"""
together = threading.Barrier(SESSIONS, timeout=600)


def visit(number):
    with webdriver.Remote(sys.argv[1], options=webdriver.ChromeOptions()) as browser:
        browser.implicitly_wait(60)
        # A page that every bench has.
        browser.get("http://localhost:4444/status")
        browser.add_cookie({"name": f"visitor-{number}", "value": "here"})
        together.wait()
        cookies = [cookie["name"] for cookie in browser.get_cookies()]
        browser.get(PAGE)
        with tempfile.NamedTemporaryFile("w") as upload:
            print(f"file {number}", end="", file=upload, flush=True)
            browser.find_element(By.ID, "file").send_keys(upload.name)
        return f"{cookies} uploaded {browser.find_element(By.ID, 'got').text}"


with concurrent.futures.ThreadPoolExecutor(SESSIONS) as threads:
    print("\n".join(threads.map(visit, range(SESSIONS))))
