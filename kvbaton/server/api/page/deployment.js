// The server's state, its workers, and what has happened to them. Events are the differences between two polls.

import {call} from "./api.js";
import {$, count, element, setText} from "./dom.js";

const POLL_TIMEOUT_MS = 2500;
const RATE_WINDOW_MS = 2000;
const GONE_SHOWN_MS = 30000;
const MAX_EVENTS = 100;

const SERVER_STATES = {
  ready: {tone: "good", text: "Ready"},
  starting: {tone: "warn", text: "Starting: waiting for workers"},
  unserved: {tone: "bad", text: "No decode worker is ready"},
  locked: {tone: "warn", text: "Needs a valid API key"},
  refused: {tone: "bad", text: "That API key is wrong"},
  stopping: {tone: "warn", text: "Shutting down"},
  frozen: {tone: "bad", text: "The server is not answering"},
  down: {tone: "bad", text: "The server is down"},
};
// By the router's word for each, and two of the page's own.
const WORKER_STATES = {
  starting: {tone: "warn", text: "starting"},
  ready: {tone: "good", text: "ready", event: "is ready"},
  draining: {tone: "warn", text: "draining", event: "is draining"},
  lost: {tone: "bad", text: "silent", event: "has gone silent"},
  died: {tone: "bad", text: "died", event: "died"},
  gone: {tone: "warn", text: "gone", event: "has gone"},
  unknown: {tone: "warn", text: "unknown"},
};

async function readServer(replyId) {
  const signal = AbortSignal.timeout(POLL_TIMEOUT_MS);
  const query = replyId ? `?reply=${encodeURIComponent(replyId)}` : "";
  const snapshot = await (await call(`workers${query}`, {signal})).json();
  try {
    snapshot.model = (await (await call("v1/models", {signal})).json()).data[0].id;
  } catch (error) {
    if (error.status !== 503 || error.code === "shutting_down") throw error;
  }
  return {...snapshot, time: performance.now()};
}

function stateAfter(error, hadKey) {
  if (error.status === 401) return hadKey ? "refused" : "locked";
  if (error.code === "shutting_down") return "stopping";
  return error.name === "TimeoutError" ? "frozen" : "down";
}

function figures(worker, earlier, seconds) {
  const rate = name => (worker[name] - (earlier ?? worker)[name]) / (seconds || 1);
  const megabytes = (rate("kv_transfer_bytes_total") + rate("kv_sent_bytes_total")) / 1e6;
  const prefillRate = rate("prefill_tokens_total");
  const texts = [`${worker.kv_pages_held} of ${count(worker.kv_pages, "page")}`, count(worker.running, "request")];
  if (worker.num_requests_waiting) texts.push(`${worker.num_requests_waiting} waiting`);
  if (worker.role === "decode") texts.push(`${rate("generation_tokens_total").toFixed(0)} tokens/s`);
  if (worker.role === "prefill" || prefillRate) texts.push(`prefill ${prefillRate.toFixed(0)}/s`);
  if (megabytes) texts.push(`${megabytes.toFixed(2)} MB/s`);
  const meter = Object.assign(element("meter", ""), {max: worker.kv_pages || 1, value: worker.kv_pages_held});
  meter.ariaLabel = "Pages held";
  return element("div", "figures", meter, ...texts.map(text => element("span", "", text)));
}

function card(id, state, ...more) {
  const {tone, text} = WORKER_STATES[state];
  return element("li", "", element("span", "name", id), element("span", `badge ${tone}`, text), ...more);
}

export class Deployment {
  state = null;
  #snapshots = [];  // those within the rate window, oldest first
  #gone = new Map();  // by id: how each worker ended, and when
  #localPrefill = null;  // the newest event, while it is about that

  get stateText() {
    return SERVER_STATES[this.state].text;
  }

  // Returns what the router says of that reply, if anything.
  async poll(replyId) {
    const hadKey = Boolean($("key").value.trim());
    let snapshot;
    try {
      snapshot = await readServer(replyId);
    } catch (error) {
      this.#showUnreachable(stateAfter(error, hadKey));
      return null;
    }
    const previous = this.#snapshots.at(-1);
    this.#snapshots = [...this.#snapshots.filter(old => snapshot.time - old.time < RATE_WINDOW_MS), snapshot];
    if (previous) this.#logChanges(previous, snapshot);
    const hasServed = this.state === "ready" || this.state === "unserved";
    this.#setState(snapshot.model ? "ready" : hasServed ? "unserved" : "starting");
    setText($("model"), snapshot.model ?? "");
    this.#showWorkers(snapshot);
    return snapshot.reply;
  }

  #setState(state) {
    if (state === this.state) return;
    const {tone, text} = SERVER_STATES[state];
    if (this.state) this.#log(tone, state === "ready" ? "The server is ready" : text);
    this.state = state;
    $("status").className = `badge ${tone}`;
    $("status").textContent = text;
    if (state === "locked") $("key").hidden = false;
    $("key").ariaInvalid = state === "refused";
  }

  // Nothing that was known is known any longer. The router that answers next may even be another.
  #showUnreachable(state) {
    const last = this.#snapshots.at(-1);
    if (last) $("workers").replaceChildren(...last.workers.map(worker => card(worker.id, "unknown")));
    this.#snapshots = [];
    setText($("model"), "");
    this.#setState(state);
  }

  #showWorkers({workers, time}) {
    const [oldest] = this.#snapshots;
    const cards = workers.toSorted((a, b) => b.role.localeCompare(a.role)).map(worker => {
      this.#gone.delete(worker.id);
      if (worker.state === "lost" || worker.state === "starting") return card(worker.id, worker.state);
      const earlier = oldest.workers.find(other => other.id === worker.id && other.state !== "starting");
      const deadLinks = worker.dead_links.map(id => element("span", "link bad", `Dead link from ${id}`));
      return card(worker.id, worker.state, figures(worker, earlier, (time - oldest.time) / 1000), ...deadLinks);
    });
    for (const [id, ended] of this.#gone) {
      if (time - ended.time > GONE_SHOWN_MS) this.#gone.delete(id);
      else cards.push(card(id, ended.state));
    }
    $("workers").replaceChildren(...cards);
  }

  #logChanges(before, after) {
    const missing = new Map(before.workers.map(worker => [worker.id, worker]));
    const earlier = new Map(missing);
    for (const worker of after.workers) missing.delete(worker.id);
    for (const worker of missing.values()) {
      const state = worker.state === "ready" ? "died" : "gone";
      this.#gone.set(worker.id, {state, time: after.time});
      this.#logState(worker.id, state);
    }
    for (const worker of after.workers) {
      if (worker.state !== earlier.get(worker.id)?.state) this.#logState(worker.id, worker.state);
      const wasDead = earlier.get(worker.id)?.dead_links ?? [];
      for (const id of worker.dead_links) {
        if (!wasDead.includes(id)) this.#log("bad", `The link from ${id} to ${worker.id} is dead`);
      }
    }
    const numMoved = after.num_migrations_total - before.num_migrations_total;
    if (numMoved > 0) this.#log("warn", `${count(numMoved, "request")} had to move to another worker`);
    for (const worker of after.workers) {
      const old = earlier.get(worker.id);
      const numTokens = old?.state === "ready" ? worker.prefill_tokens_total - old.prefill_tokens_total : 0;
      if (worker.role === "decode" && numTokens > 0) this.#logLocalPrefill(worker.id, numTokens);
    }
  }

  #logState(id, state) {
    const {tone, event} = WORKER_STATES[state];
    if (event) this.#log(tone, `${id} ${event}`);
  }

  // A long prompt takes many polls, so its line grows instead of repeating.
  #logLocalPrefill(id, numTokens) {
    if (this.#localPrefill?.id === id) {
      numTokens += this.#localPrefill.numTokens;
      $("events").firstChild.remove();
    }
    this.#log("warn", `${id} prefilled ${count(numTokens, "token")} itself`);
    this.#localPrefill = {id, numTokens};
  }

  #log(tone, text) {
    const time = element("time", "", new Date().toLocaleTimeString("en-GB"));
    $("events").prepend(element("p", "", time, element("span", tone, text)));
    $("events").children[MAX_EVENTS]?.remove();
    $("last-event").replaceChildren(element("span", tone, text));
    this.#localPrefill = null;
  }
}
