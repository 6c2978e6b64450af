"""The status page in a headless Chromium, on a real router with stand-in workers."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By

from benchmarks.browser import INSTALL_HINT, open_browser, set_viewport
from tests.support.lone_router import running_router
from tests.support.models import byte_tokenizer
from tests.support.needs import need_program
from tests.support.programs import wait_for
from tests.support.stand_in_cluster import stand_in_cluster
from tests.support.stand_in_server import StandInServer

MARKUP = "<img src=x onerror=alert(1)><u>é</u>"
PAIR = ["prefill", "decode"]


class Page:
    def __init__(self, browser):
        self.browser = browser

    def open(self, url):
        self.browser.get_log("browser")  # Drops the earlier tests' entries.
        self.browser.get(url)

    def find_all(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def text(self, selector="body"):
        """The text that a user sees. One script reads it, so a reload cannot come in between."""
        script = "const e = document.querySelector(arguments[0]);"
        script += "return e?.checkVisibility() ? e.innerText : ''"
        return self.browser.execute_script(script, selector)

    def wait_for(self, words, selector="body"):
        wait_for(lambda: words in self.text(selector), f"{words!r} in {selector}", 60, 0.05)

    def press(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()

    def tab_to(self, element_id):
        for _ in range(12):
            if self.browser.switch_to.active_element.get_attribute("id") == element_id:
                return
            self.press(Keys.TAB)
        pytest.fail(f"the Tab key does not reach #{element_id}")

    def send_prompt(self, text="Hello"):
        self.tab_to("prompt")
        actions = ActionChains(self.browser).send_keys(text)
        actions.key_down(Keys.CONTROL).send_keys(Keys.ENTER).key_up(Keys.CONTROL).perform()


@pytest.fixture(scope="module")
def browser():
    for program in ("chromium", "chromedriver"):
        need_program(program, INSTALL_HINT)
    with open_browser() as browser:
        yield browser


@pytest.fixture
def page(browser):
    yield Page(browser)
    browser.get("about:blank")


def say(worker, text, then_pause_s=0):
    """Make the worker answer with `text`, and after a pause with a full stop."""
    *tokens, full_stop = byte_tokenizer().encode(f"{text}.", add_special_tokens=False).ids
    worker.reply = [*((0, token) for token in tokens), (then_pause_s, full_stop)]


@contextlib.contextmanager
def prefix_proxy(router_url):
    """Serves the router under /llm, as an ingress does. `paths` has every path that was asked."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            proxy.paths.append(self.path)
            if proxy.hangs:
                return self.rfile.read()  # Until the browser gives up.
            if not self.path.startswith("/llm"):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            url = router_url + self.path.removeprefix("/llm")
            if not proxy.passes_host:
                del self.headers["host"]
            reply = client.request(self.command, url, headers=self.headers.items(), content=body)
            self.send_response_only(reply.status_code)
            for name in ("content-type", "content-security-policy", "x-kvrelay-decode-worker"):
                self.send_header(name, reply.headers.get(name, ""))
            self.end_headers()
            return self.wfile.write(reply.content)

        do_POST = do_GET

    with (
        httpx.Client(trust_env=False, timeout=60) as client,
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy,
    ):
        proxy.paths, proxy.hangs, proxy.passes_host = [], False, True
        proxy.url = f"http://127.0.0.1:{proxy.server_port}/llm"
        threading.Thread(target=proxy.serve_forever).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


def test_a_user_with_a_key_and_a_keyboard_sees_the_cluster_and_tries_a_prompt(page, tiny):
    flags = "--api-key", "user-key", "--served-model-name", MARKUP, "--reasoning-parser", "think"
    with stand_in_cluster(tiny(), PAIR, *flags, "--ttft-target", 600, admin_key="root") as cluster:
        decode = cluster.workers[1]
        decode.state.waiting, decode.state.last_error = 187, MARKUP
        say(decode, f"<think>Hm {MARKUP}</think>Yes {MARKUP}")
        page.open(cluster.url)
        page.wait_for("needs a key")
        page.press("wrong-ключ", Keys.ENTER)
        page.wait_for("refused that key")
        assert "decode-0" not in page.browser.page_source
        assert "onerror" not in page.browser.page_source
        page.browser.get_log("browser")  # Drops the entries for status 401.

        page.press("user-key", Keys.ENTER)
        page.wait_for("187 requests are waiting for pages or a slot on decode", "#verdict")
        assert page.text("#decode-workers .worker").split()[:6] == [
            *("decode-0", "ready", "0", "running", "187", "waiting")
        ]
        page.send_prompt()
        page.wait_for(" out", "#prompt-facts")
        assert page.text("#prompt-facts").startswith("TTFT ")
        assert "decode-0 alone" in page.text("#prompt-facts")
        page.wait_for("of 1 request", "#good")
        assert "target 600.0 s" in page.text("#ttft")

        assert page.text("#model") == MARKUP
        assert page.text("#worker-notes") == f"decode-0: last error: {MARKUP}"
        assert page.text("#thoughts-text") == f"Hm {MARKUP}"
        assert page.text("#answer") == f"Yes {MARKUP}."
        assert not page.find_all("u, img[onerror]")
        assert page.browser.get_log("browser") == []

        page.find_all("#forget-key")[0].click()
        page.wait_for("needs a key")
        assert "decode-0" not in page.browser.page_source


def test_another_engines_server_is_shown_beside_our_own_workers(page, tiny):
    with StandInServer(tiny().folder) as server, stand_in_cluster(tiny(), PAIR) as cluster:
        cluster.send("POST /workers", {"role": "decode", "address": server.url}).raise_for_status()
        page.open(cluster.url)
        page.wait_for("decode-1", "#decode-workers")
        own, other = (card.text for card in page.find_all("#decode-workers .worker"))
        assert other.split()[:2] == ["decode-1", "ready"]
        assert ("vllm" in own, "vllm" in other, "weights" in own + other) == (False, True, False)
        assert page.browser.get_log("browser") == []


def test_only_the_pages_own_files_are_served(tiny):
    with stand_in_cluster(tiny(), [], "--api-key", "user-key") as cluster:
        for path in ("/static/routes.py", "/static/..%2Froutes.py", "/static/index.html"):
            assert cluster.send(f"GET {path}").status_code == 404
        assert cluster.send("GET /cluster/summary").status_code == 401
        assert "default-src 'none'" in cluster.send("HEAD /").headers["content-security-policy"]


def test_the_pages_files_are_served_to_an_allowed_origin_alone(tiny):
    with running_router(tiny(), "--allowed-origins", "https://llm.test") as send:
        assert send("GET /static/main.js", origin="https://llm.test").status_code == 200
        assert send("GET /static/main.js", origin="https://other.test").status_code == 403
        assert send("GET /cluster/summary", origin="https://llm.test").status_code == 403


@pytest.mark.slow
def test_the_browser_refuses_markup_from_strings_and_other_origins(page, tiny):
    with stand_in_cluster(tiny(), PAIR) as cluster, prefix_proxy(cluster.url) as other_origin:
        page.open(cluster.url)
        page.wait_for("decode-0")
        script = """try { document.body.innerHTML = '<u>' } catch (error) { var name = error.name }
            fetch(arguments[0], {mode: 'no-cors'}).finally(() => arguments[1](name))"""
        assert page.browser.execute_async_script(script, other_origin.url) == "TypeError"
        assert other_origin.paths == []


@pytest.mark.slow
def test_a_reply_shows_as_it_streams_and_escape_cancels_it(page, tiny):
    with stand_in_cluster(tiny(), PAIR) as cluster:
        say(cluster.workers[1], "So far", then_pause_s=600)
        page.open(cluster.url)
        page.wait_for("decode-0")
        page.tab_to("prompt-kind")
        page.press(Keys.DOWN)  # Plain text.
        page.send_prompt()
        page.wait_for("So far", "#answer")
        page.wait_for("1", "#in-flight")
        assert page.text("#send") == "Stop"
        page.press(Keys.ESCAPE)
        page.wait_for("stopped", "#prompt-facts")
        page.wait_for("0", "#in-flight")


@pytest.mark.slow
def test_with_the_admin_key_the_prompt_box_asks_for_a_teams_key(page, tiny, tmp_path):
    (keys := tmp_path / "keys.yaml").write_text("search: {key: key-of-the-search-team}")
    with stand_in_cluster(tiny(), PAIR, "--api-keys-file", keys, admin_key="root") as cluster:
        say(cluster.workers[1], "Fine")
        page.open(cluster.url)
        page.wait_for("needs a key")
        page.press("root", Keys.ENTER)
        page.wait_for("decode-0")
        page.send_prompt()
        page.wait_for("a team's key", "#prompt-error")
        page.press("key-of-the-search-team", Keys.ENTER)
        page.wait_for("Fine.", "#answer")


@pytest.mark.slow
def test_a_revoked_key_clears_the_page(page, tiny, tmp_path):
    (keys := tmp_path / "keys.yaml").write_text("search: {key: key-of-the-search-team}")
    with stand_in_cluster(tiny(), PAIR, "--api-keys-file", keys, admin_key="root") as cluster:
        page.open(cluster.url)
        page.wait_for("needs a key")
        page.press("key-of-the-search-team", Keys.ENTER)
        page.wait_for("decode-0")
        keys.write_text("search: {key: a-new-key-of-the-search-team}")
        page.wait_for("refused that key")
        assert "decode-0" not in page.browser.page_source


@pytest.mark.slow
def test_it_works_behind_a_path_prefix_even_without_the_last_slash(page, tiny):
    with stand_in_cluster(tiny(), PAIR) as cluster, prefix_proxy(cluster.url) as proxy:
        say(cluster.workers[1], "Fine")
        page.open(proxy.url)
        page.wait_for("decode-0")
        page.send_prompt()
        page.wait_for("Fine.", "#answer")
        assert "/llm/v1/chat/completions" in proxy.paths


@pytest.mark.slow
def test_it_works_from_an_allowed_origin_behind_a_proxy_that_replaces_the_host(page, tiny):
    flags = "--api-key=k", "--allowed-origins", "*"
    with (
        stand_in_cluster(tiny(), PAIR, *flags, admin_key="root") as cluster,
        prefix_proxy(cluster.url) as proxy,
    ):
        proxy.passes_host = False
        say(cluster.workers[1], "Fine")
        page.open(f"{proxy.url}/")
        page.wait_for("needs a key")
        page.press("k", Keys.ENTER)
        page.wait_for("decode-0")
        page.send_prompt()
        page.wait_for("Fine.", "#answer")


@pytest.mark.slow
def test_it_says_when_the_router_hangs_or_stops_and_recovers_by_itself(page, tiny):
    with stand_in_cluster(tiny(), PAIR) as cluster:
        with prefix_proxy(cluster.url) as proxy:
            page.open(f"{proxy.url}/")
            page.wait_for("live", "#connection")
            proxy.hangs = True
            page.wait_for("The router is not answering", "#outage")
            proxy.hangs = False
            page.wait_for("live", "#connection")
            assert page.text("#outage") == ""
        say(cluster.workers[1], "So far", then_pause_s=600)
        page.open(cluster.url)
        page.wait_for("decode-0")
        page.send_prompt()
        page.wait_for("So far", "#answer")
    page.wait_for("The figures below are from", "#outage")
    page.wait_for("the router is shutting down", "#prompt-error")


@pytest.mark.slow
def test_a_hidden_tab_stops_polling(page, tiny):
    def count_polls(proxy):
        return proxy.paths.count("/llm/cluster/summary")

    with (
        stand_in_cluster(tiny(), PAIR) as cluster,
        prefix_proxy(cluster.url) as first,
        prefix_proxy(cluster.url) as second,
    ):
        page.open(f"{first.url}/")
        page.wait_for("decode-0")
        first_tab = page.browser.current_window_handle
        page.browser.switch_to.new_window("tab")
        page.open(f"{second.url}/")  # The visible tab's polls are the test's clock.
        wait_for(lambda: count_polls(second) >= 2, "the second tab to poll")
        num_polls = count_polls(first)
        wait_for(lambda: count_polls(second) >= 6, "the second tab to poll again")
        assert count_polls(first) == num_polls
        page.browser.close()
        page.browser.switch_to.window(first_tab)
        wait_for(lambda: count_polls(first) >= num_polls + 2, "the first tab to poll again")


@pytest.mark.slow
def test_64_workers_a_rollout_and_decisions_fit_a_phone_in_light_and_dark(page, tiny):
    rollout = {"state": "running", "model": "x" * 200, "replaced": 3, "total": 64, "error": None}
    rollout |= {"events": [{"text": MARKUP}], "retiring": ["prefill-0"]}
    decisions = [{"time": 0, "action": f"action {n}", "reason": MARKUP} for n in range(50)]
    autoscale = {"wanted": {"prefill": 15, "decode": 49}, "decisions": decisions}
    with stand_in_cluster(tiny(), ["prefill"] * 16 + ["decode"] * 48) as cluster:
        cluster.router.cluster_report.add_section("rollout", lambda: rollout)
        cluster.router.cluster_report.add_section("autoscale", lambda: autoscale)
        cluster.workers[20].state.overdue_s = 1000
        page.open(cluster.url)
        page.wait_for("decode-4 is down.", "#verdict")
        assert len(page.find_all(".worker")) == 64
        assert page.text("#prefill-workers .state") == "retiring"
        assert "47 of 48 ready" in page.text("#decode-workers h3")
        assert page.text("#rollout-text").endswith(f"3 of 64 workers replaced · {MARKUP}")
        assert page.text("#wanted") == "wants 15 prefill and 49 decode"
        assert page.text("#decisions li").endswith(f"action 49\n{MARKUP}")
        set_viewport(page.browser, 340, 700)
        brightness = []
        for scheme in ("light", "dark"):
            feature = {"name": "prefers-color-scheme", "value": scheme}
            page.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [feature]})
            colour = page.find_all("body")[0].value_of_css_property("background-color")
            brightness.append(int(colour.partition("(")[2].split(",")[0]))
            assert page.browser.execute_script("return document.documentElement.scrollWidth") <= 340
        assert brightness[0] > 200 > 50 > brightness[1]

        rollout["state"] = "done"
        cluster.send("DELETE /workers/decode-47").raise_for_status()
        wait_for(lambda: len(page.find_all(".worker")) == 63, "the worker to leave the page")
        assert page.text("#rollout") == ""
