// Polls the router while the tab is visible, and asks for a key if the router wants one.

import { find, setText } from "./dom.js";
import { showOverview } from "./overview.js";
import { setUpPromptBox } from "./prompt.js";
import { RouterError, callRouter, saveKey, savedKey } from "./router.js";
import { showWorkers } from "./workers.js";

const POLL_INTERVAL_MS = 1000;
const POLL_TIMEOUT_MS = 5000;

let nextPoll; // The timer of the next poll.
let runningPoll; // The `AbortController` of the latest poll.
let lastAnswerTime = null;

/** Polls now, in place of any running or planned poll. In a hidden tab, only stops the polling. */
async function poll() {
  clearTimeout(nextPoll);
  runningPoll?.abort();
  if (document.hidden || !find("#key-form").hidden) return;
  const { signal: replaced } = (runningPoll = new AbortController());
  const signal = AbortSignal.any([replaced, AbortSignal.timeout(POLL_TIMEOUT_MS)]);
  let cluster;
  try {
    cluster = await (await callRouter("cluster/summary", { key: savedKey(), signal })).json();
  } catch (error) {
    if (replaced.aborted) return;
    if (error.status === 401 || error.status === 403) return askForKey(error);
    showOutage(error);
  }
  nextPoll = setTimeout(poll, POLL_INTERVAL_MS);
  if (cluster) showCluster(cluster);
}

function showCluster(cluster) {
  lastAnswerTime = new Date();
  showConnection("live", "ok");
  find("main").hidden = false;
  find("#forget-key").hidden = !savedKey();
  setText(find("#model"), cluster.model);
  document.title = `${cluster.model} · kvrelay`;
  showOverview(cluster);
  showWorkers(cluster);
}

function showOutage(error) {
  const cause = error instanceof RouterError ? ` (${error.message})` : "";
  const age = lastAnswerTime ? ` The figures below are from ${lastAnswerTime.toLocaleTimeString()}.` : "";
  setText(find("#outage"), `The router is not answering${cause}.${age} The page keeps trying.`);
  showConnection("no answer", "error");
}

function showConnection(text, level) {
  setText(find("#connection"), text);
  find("#connection").dataset.level = level;
  find("#outage").hidden = level !== "error";
  find("main").classList.toggle("stale", level === "error");
}

function askForKey(refusal) {
  if (lastAnswerTime) return location.reload(); // The key was revoked. A reload clears the cluster's figures.
  setText(find("#key-error"), savedKey() ? `The router refused that key: ${refusal.message}` : "");
  saveKey("");
  showConnection("locked", "");
  find("#key-form").hidden = false;
  find("#key").focus();
}

find("#key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  saveKey(find("#key").value.trim());
  event.target.reset();
  event.target.hidden = true;
  poll();
});
find("#forget-key").addEventListener("click", () => {
  saveKey("");
  location.reload();
});
document.addEventListener("visibilitychange", poll);
setUpPromptBox();
poll();
