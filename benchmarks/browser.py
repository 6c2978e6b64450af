"""Starts a headless Chromium, for the status page's benchmark, picture and tests."""

import shutil

from selenium.webdriver import Chrome, ChromeOptions, ChromeService

INSTALL_HINT = "on Debian, apt-get install chromium chromium-driver"


def open_browser(width: int = 1280, height: int = 900) -> Chrome:
    """The browser is a context manager. It records the console, for `get_log("browser")`."""
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):  # Without the two paths, Selenium would download a browser.
        raise SystemExit(f"this needs chromium and chromedriver: {INSTALL_HINT}")
    options = ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for argument in (
        "--headless",
        "--no-sandbox",  # The sandbox cannot start as root, and the browser opens only our page.
        "--disable-gpu",
        "--disable-dev-shm-usage",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",  # Chromium contacts no one.
        f"--window-size={width},{height}",
    ):
        options.add_argument(argument)
    return Chrome(options, ChromeService(driver))


def set_viewport(browser: Chrome, width: int, height: int | None = None) -> None:
    """Give the page this size in pixels. Without `height`, fit the height of the page's body."""
    metrics = {"width": width, "height": height or 600, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    if height is None:
        set_viewport(browser, width, browser.execute_script("return document.body.offsetHeight"))
