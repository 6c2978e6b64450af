"""Takes the picture of the status page that the README shows, from a real cluster under load."""

import io
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from PIL import Image
from selenium.webdriver import Chrome
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from benchmarks.browser import open_browser, set_viewport
from benchmarks.harness import KVRELAY, MODEL, new_parser, running, word_ids
from kvrelay.common.config.flags import flag_type
from kvrelay.common.config.settings import COUNT

_PICTURE = Path(__file__).parents[1] / "docs/status-page.png"
_QUESTION = "Why is the sky blue? Answer in two sentences."
_WIDTH = 1100
_TIMEOUT_S = 300


def send_requests(url: str, seed: int, done: threading.Event) -> None:
    """Act as one user, who sends prompts of random words with pauses in between."""
    rng, words = random.Random(seed), word_ids()
    with httpx.Client(trust_env=False, timeout=_TIMEOUT_S) as client:
        while not done.wait(rng.uniform(0, 2)):
            prompt = rng.choices(words, k=rng.randint(50, 500))
            body = {"prompt": prompt, "max_tokens": rng.randint(30, 120), "ignore_eos": True}
            client.post(f"{url}/v1/completions", json=body).raise_for_status()


def ask_question(browser: Chrome) -> None:
    browser.find_element(By.ID, "prompt").send_keys(_QUESTION)
    (button := browser.find_element(By.ID, "send")).click()
    WebDriverWait(browser, _TIMEOUT_S).until(lambda _: button.text == "Send")
    if error := browser.find_element(By.ID, "prompt-error").text:
        raise SystemExit(f"the prompt failed: {error}")


def main() -> None:
    parser, count = new_parser(__doc__), flag_type(COUNT)
    parser.add_argument("--seconds", type=count, default=60, help="of load before the picture")
    parser.add_argument("--users", type=count, default=3, help="who send requests")
    parser.add_argument("--output", type=Path, default=_PICTURE, help="the PNG file to write")
    args = parser.parse_args()
    serve = [KVRELAY, "serve", MODEL, "--prefill", 1, "--decode", 2, "--max-total-tokens", 4096]
    with (
        running(serve, "/ready") as server,
        open_browser() as browser,
        ThreadPoolExecutor(args.users) as pool,
    ):
        browser.get(f"{server.url}/")
        done = threading.Event()
        users = [pool.submit(send_requests, server.url, n, done) for n in range(args.users)]
        try:
            time.sleep(args.seconds)
            ask_question(browser)
            set_viewport(browser, _WIDTH)
            picture = Image.open(io.BytesIO(browser.get_screenshot_as_png()))
        finally:
            done.set()
        for user in users:
            user.result()
    picture.quantize(256, Image.Quantize.MAXCOVERAGE).save(args.output, optimize=True)
    print(f"wrote {args.output}")


if __name__ == "__main__":
    main()
