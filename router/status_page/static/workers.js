// Shows a card for each worker, grouped by role, and the workers' errors and warnings.

import { find, fromTag, fromTemplate, setText, setWidth, showList } from "./dom.js";
import { count, countOf, joinFacts, percent } from "./format.js";

const MAX_LARGE_CARDS = 12; // A larger cluster gets smaller cards.
const MAX_IDS_IN_NOTE = 4;
// The colour of a worker's card, by the worker's state. A state that is not listed is shown as an error.
const STATE_LEVELS = { ready: "ok", starting: "warning", draining: "warning", retiring: "warning" };

const isOwn = (worker) => worker.engine === "kvrelay"; // And not another engine's server.

export function showWorkers({ workers: reported, waiting, busy, rollout }) {
  // In a rollout, an old worker that only finishes its streams is still reported as ready.
  const isRetiring = (worker) => worker.state === "ready" && rollout?.retiring.includes(worker.id);
  const workers = reported.map((worker) => (isRetiring(worker) ? { ...worker, state: "retiring" } : worker));
  find("#workers").classList.toggle("dense", workers.length > MAX_LARGE_CARDS);
  const revisions = new Set(workers.filter(isOwn).map((worker) => worker.weights_revision));
  for (const role of ["prefill", "decode"]) {
    const group = find(`#${role}-workers`);
    const members = workers.filter((worker) => worker.role === role);
    const numReady = members.filter((worker) => worker.state === "ready").length;
    group.hidden = role === "prefill" && !members.length;
    const facts = joinFacts(`${numReady} of ${members.length} ready`, `${count(waiting[role])} waiting for ${role}`);
    setText(find("small", group), facts);
    showList(find("ul", group), members, fromTemplate("#worker-template"), (card, worker) =>
      showWorker(card, worker, busy[worker.id], revisions.size > 1),
    );
  }
  showList(find("#worker-notes"), collectNotes(workers), fromTag("li"), setText);
}

/** `busyShare` is undefined for a worker that is not up. */
function showWorker(card, worker, busyShare, showsWeights) {
  const { pages } = worker;
  card.dataset.level = find(".state", card).dataset.level = STATE_LEVELS[worker.state] ?? "error";
  for (const key of ["id", "state"]) setText(find(`.${key}`, card), worker[key]);
  for (const key of ["running", "waiting"]) setText(find(`.${key}`, card), count(worker[key]));
  find(".id", card).title = worker.address ?? "";
  find(".waiting", card).classList.toggle("warning", worker.waiting > 0);

  const bar = find(".bar", card);
  const states = ["held", "cached", "quarantined"];
  for (const state of states) setWidth(find(`.${state}`, bar), pages[state] / pages.total);
  const counts = [...states, "free"].map((state) => `${count(pages[state])} ${state}`);
  bar.title = `Pages: ${counts.join(", ")}`;

  const detail = joinFacts(
    !isOwn(worker) && worker.engine,
    pages.total && `${percent(pages.held, pages.total)} held`,
    busyShare !== undefined && `${percent(busyShare)} busy`,
    worker.restarts && countOf(worker.restarts, "restart"),
    showsWeights && isOwn(worker) && `weights ${worker.weights_revision.slice(0, 8)}`,
  );
  setText(find(".detail", card), detail);
}

/** One line for each distinct error or warning, with the workers that report it. */
function collectNotes(workers) {
  const idsByNote = new Map();
  for (const { id, last_error, warning } of workers) {
    for (const note of [last_error && `last error: ${last_error}`, warning].filter(Boolean)) {
      idsByNote.set(note, [...(idsByNote.get(note) ?? []), id]);
    }
  }
  return [...idsByNote].map(([note, ids]) => {
    const others = ids.length > MAX_IDS_IN_NOTE ? ` and ${ids.length - MAX_IDS_IN_NOTE} more` : "";
    return `${ids.slice(0, MAX_IDS_IN_NOTE).join(", ")}${others}: ${note}`;
  });
}
