// Shows the verdict, the last minute's requests, a rollout and the autoscaler's decisions.

import { find, fromTag, fromTemplate, setText, setWidth, showList } from "./dom.js";
import { NO_VALUE, count, countOf, duration, joinFacts, percent } from "./format.js";

const MAX_DECISIONS = 8;

export function showOverview({ verdict, recent, targets, router, rollout, autoscale }) {
  setText(find("#verdict"), verdict.text);
  find("#verdict").dataset.level = verdict.level;
  showGoodShare(find("#good"), recent);
  showLatency(find("#ttft"), recent.ttft_s, targets.ttft_s);
  showLatency(find("#gap"), recent.longest_gap_s, targets.itl_s);
  showTraffic(recent, router);
  showStages(Object.entries(recent.mean_stage_s), recent.requests);
  showRollout(rollout);
  showAutoscale(autoscale);
}

function showGoodShare(tile, { judged, good, missed_ttft, missed_gap }) {
  setText(find(".figure", tile), judged ? percent(good, judged) : NO_VALUE);
  setText(find(".unit", tile), judged ? `${count(good)} of ${countOf(judged, "request")}` : "");
  setWidth(find(".good", tile), good / judged);
  setWidth(find(".missed", tile), 1 - good / judged);
  const misses = `${count(missed_ttft)} missed the TTFT, ${count(missed_gap)} the gap`;
  setText(find(".detail", tile), judged ? misses : "No request to judge");
}

function showLatency(tile, latency, targetS) {
  setText(find(".target", tile), targetS ? `target ${duration(targetS)}` : "no target yet");
  setText(find(".figure", tile), latency ? duration(latency.p50) : NO_VALUE);
  setText(find(".unit", tile), latency ? "median" : "");
  const tail = latency && joinFacts(`p90 ${duration(latency.p90)}`, `max ${duration(latency.max)}`);
  setText(find(".detail", tile), tail ?? "None in the last minute");

  const chart = find(".chart", tile);
  const topS = Math.max(latency?.max ?? 0, targetS ?? 0);
  chart.classList.toggle("has-target", Boolean(latency && targetS));
  chart.style.setProperty("--target", `${(100 * targetS) / topS}%`);
  showList(chart, latency?.max_by_slot ?? [], fromTag("i"), (bar, seconds) => {
    bar.style.height = seconds === null ? 0 : `max(2px, ${(100 * seconds) / topS}%)`;
    bar.classList.toggle("missed", Boolean(targetS) && seconds > targetS);
    bar.title = seconds === null ? "" : `The slowest in these 2 s: ${duration(seconds)}`;
  });
}

function showTraffic(recent, router) {
  setText(find("#traffic .figure"), count(recent.output_tokens / Math.max(recent.window_s, 1)));
  setText(find("#ended"), countOf(recent.requests, "request"));
  setText(find("#in-flight"), count(router.requests));
  setText(find("#errors"), `${count(recent.refused)}, ${count(recent.failed)}`);
  find("#errors").classList.toggle("error", recent.refused + recent.failed > 0);
}

function showStages(stages, numRequests) {
  const totalS = stages.reduce((sum, [, seconds]) => sum + seconds, 0);
  showList(find("#stages .bar"), stages, fromTag("i"), (part, [stage, seconds]) => {
    part.className = stage;
    setWidth(part, seconds / totalS);
  });
  showList(find("#stages .legend"), stages, fromTemplate("#stage-template"), (item, [stage, seconds]) => {
    find("i", item).className = stage;
    setText(find("span", item), stage.replace("_", " "));
    setText(find("b", item), numRequests ? duration(seconds) : NO_VALUE);
  });
}

function showRollout(rollout) {
  find("#rollout").hidden = !rollout || rollout.state === "done";
  if (!rollout) return;
  const progress = `${rollout.replaced} of ${countOf(rollout.total, "worker")} replaced`;
  const hasFailed = rollout.state === "failed";
  const lastEvent = rollout.error ?? rollout.events.at(-1)?.text;
  setText(find("#rollout-state"), rollout.state);
  setText(find("#rollout-text"), joinFacts(rollout.model, progress, lastEvent));
  find("#rollout-text").classList.toggle("error", Boolean(rollout.error));
  Object.assign(find("#rollout-progress"), { max: rollout.total, value: rollout.replaced, hidden: hasFailed });
}

function showAutoscale(autoscale) {
  find("#autoscale").hidden = !autoscale;
  if (!autoscale) return;
  const wanted = Object.entries(autoscale.wanted).map(([role, number]) => `${number} ${role}`);
  setText(find("#wanted"), `wants ${wanted.join(" and ")}`);
  const newestFirst = autoscale.decisions.slice(-MAX_DECISIONS).reverse();
  showList(find("#decisions"), newestFirst, fromTemplate("#decision-template"), (item, decision) => {
    setText(find("time", item), new Date(1000 * decision.time).toLocaleTimeString());
    setText(find("b", item), decision.action);
    setText(find("span", item), decision.reason);
  });
}
