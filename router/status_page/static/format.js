// Numbers as the page shows them.

export const NO_VALUE = "–";

export function duration(seconds) {
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  return `${seconds.toFixed(seconds < 10 ? 2 : 1)} s`;
}

export const count = (number) => Math.round(number).toLocaleString("en-US");

export const countOf = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** Rounds down, so that 100% means all. */
export const percent = (part, whole = 1) => `${Math.floor((100 * part) / whole)}%`;

export const joinFacts = (...facts) => facts.filter(Boolean).join(" · ");
