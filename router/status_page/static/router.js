// Calls the router that served the page, with the user's key.

// The item's name has the page's path, because routers behind one proxy share one `sessionStorage`.
const KEY_ITEM = `kvrelay key for ${location.pathname}`;

export const savedKey = () => sessionStorage.getItem(KEY_ITEM) ?? "";
export const saveKey = (key) => sessionStorage.setItem(KEY_ITEM, key);

/** A reply with an error status, from the router or from a proxy in front of the router. */
export class RouterError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** Fetches a path relative to the page. A `body` makes the request a POST. Throws `RouterError`. */
export async function callRouter(path, { key, body, signal }) {
  // A header holds bytes, and the router compares them with its keys' UTF-8.
  const keyBytes = String.fromCharCode(...new TextEncoder().encode(key));
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: {
      ...(key && { authorization: `Bearer ${keyBytes}` }),
      ...(body && { "content-type": "application/json" }),
    },
    body: body && JSON.stringify(body),
    signal,
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  throw new RouterError(response.status, reply?.error?.message ?? `status ${response.status}`);
}

/** Yields the chunks of a streamed completion. Throws if the stream fails or is cut off. */
export async function* readChunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new RouterError(response.status, chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("the stream was cut off");
}
