// Calls to the router. Paths are relative, so the page also works under a proxy's prefix.

import {$} from "./dom.js";

// The server answered, with an error. Any other exception means that it did not answer.
export class ApiError extends Error {
  constructor({message, code}, status) {
    super(message);
    this.code = code;
    this.status = status;
  }
}

export async function call(path, options) {
  const key = String.fromCharCode(...new TextEncoder().encode($("key").value.trim()));  // a header holds only bytes
  const headers = {
    "Content-Type": "application/json",
    "X-Requested-With": "kvbaton",  // by this the router knows its own page, even behind a proxy that rewrites Host
    ...(key && {Authorization: `Bearer ${key}`}),
  };
  const response = await fetch(path, {...options, headers, cache: "no-store"});
  if (response.ok) return response;
  const body = await response.json().catch(() => null);  // a proxy's error is not JSON
  throw new ApiError({message: `HTTP ${response.status}`, ...body?.error}, response.status);
}

export async function* streamEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (pending + piece.value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter(line => line.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ApiError(event.error);
      yield event;
    }
  }
}
