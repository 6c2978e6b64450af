// The prompt box: streams one reply, and shows its latencies and the workers that took it.

import { find, setText } from "./dom.js";
import { countOf, duration, joinFacts } from "./format.js";
import { RouterError, callRouter, readChunks, savedKey } from "./router.js";

let runningRequest = null; // The `AbortController` of the reply that is streaming.

export function setUpPromptBox() {
  const form = find("#prompt-form");
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!runningRequest) send();
  });
  find("#send").addEventListener("click", (event) => {
    if (!runningRequest) return;
    event.preventDefault(); // The button says "Stop".
    runningRequest.abort();
  });
  form.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
    if (event.key === "Escape") runningRequest?.abort();
  });
}

async function send() {
  const { signal } = (runningRequest = new AbortController());
  for (const selector of ["#thoughts-text", "#answer", "#prompt-error"]) setText(find(selector), "");
  find("#thoughts").hidden = true;
  setText(find("#send"), "Stop");
  setText(find("#prompt-facts"), "Waiting for the first token…");
  const reply = { startMs: performance.now() };
  try {
    await streamReply(reply, signal);
  } catch (error) {
    if (signal.aborted) reply.finishReason = "stopped";
    else showError(error);
  }
  showFacts(reply);
  setText(find("#send"), "Send");
  runningRequest = null;
}

/** Shows the text as it arrives, and fills `reply` with what `showFacts` needs. */
async function streamReply(reply, signal) {
  const prompt = find("#prompt").value;
  const isChat = find("#prompt-kind").value === "chat";
  const body = {
    ...(isChat ? { messages: [{ role: "user", content: prompt }] } : { prompt }),
    max_tokens: find("#max-tokens").valueAsNumber,
    stream: true,
    stream_options: { include_usage: true },
  };
  const key = find("#prompt-key").value.trim() || savedKey();
  const response = await callRouter(isChat ? "v1/chat/completions" : "v1/completions", { key, body, signal });
  reply.headers = response.headers;
  for await (const { choices: [choice], usage } of readChunks(response)) {
    reply.usage = usage;
    if (!choice) continue;
    if (reply.ttftS === undefined) {
      reply.ttftS = (performance.now() - reply.startMs) / 1000;
      showFacts(reply);
    }
    if (choice.delta?.reasoning) {
      find("#thoughts").hidden = false;
      find("#thoughts-text").append(choice.delta.reasoning); // `append` makes a string a text node.
    }
    find("#answer").append(choice.text ?? choice.delta.content ?? "");
    reply.finishReason = choice.finish_reason;
  }
}

function showFacts({ ttftS, headers, usage, finishReason }) {
  const decode = headers?.get("x-kvrelay-decode-worker");
  const prefill = headers?.get("x-kvrelay-prefill-worker");
  const cached = usage?.prompt_tokens_details.cached_tokens;
  const facts = joinFacts(
    ttftS !== undefined && `TTFT ${duration(ttftS)}`,
    decode && (prefill ? `${prefill} → ${decode}` : `${decode} alone`),
    usage && `${countOf(usage.prompt_tokens, "token")} in (${cached} cached), ${usage.completion_tokens} out`,
    { length: "reached the token limit", stopped: "stopped" }[finishReason],
    headers?.get("x-kvrelay-warning"),
  );
  setText(find("#prompt-facts"), facts);
}

function showError(error) {
  const text = error instanceof RouterError ? error.message : `The connection to the router failed: ${error.message}`;
  setText(find("#prompt-error"), text);
  if (error.status === 401) { // The saved key may be the admin key, which cannot send a prompt.
    find("#prompt-key-label").hidden = false;
    find("#prompt-key").focus();
  }
}
