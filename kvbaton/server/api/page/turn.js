// One question and its answer, with what happened to the answer on its way.

import {count, element, setText} from "./dom.js";

function summary(usage, stats) {
  const cached = usage.prompt_tokens_details.cached_tokens;
  const prompt = [count(usage.prompt_tokens, "prompt token")];
  if (cached) prompt.push(`${cached} cached`);
  if (stats.transferred_tokens) prompt.push(`${stats.transferred_tokens} handed off by ${stats.prefill_worker}`);
  else if (usage.prompt_tokens - 1 > cached) prompt.push("prefilled by the decode worker itself");
  if (stats.recomputed_tokens) prompt.push(`${stats.recomputed_tokens} recomputed`);
  const answer = [`${count(usage.completion_tokens, "new token")} from ${stats.decode_worker}`];
  if (stats.drafted_tokens) answer.push(`${stats.accepted_tokens} of ${count(stats.drafted_tokens, "draft")} accepted`);
  return `${prompt.join(", ")}. ${answer.join(", ")}.`;
}

export class Turn {
  replyId = null;  // known from the first event on
  finishReason = null;
  #reasoning = element("div", "reasoning");
  #reasoningBox = element("details", "", element("summary", "", "Reasoning"), this.#reasoning);
  #answer = element("div", "answer");
  #progress = element("p", "note progress", "Waiting for the first token…");
  #numMigrations = 0;

  constructor(question) {
    this.question = question;
    Object.assign(this.#reasoningBox, {hidden: true, open: true});
    this.#progress.role = "status";
    this.node = element("article", "turn", element("div", "question", question));
    this.node.append(this.#reasoningBox, this.#answer, this.#progress);
  }

  // For the next request. An answer that was stopped or cut stays in the conversation, as far as it got.
  get messages() {
    const answer = {role: "assistant", content: this.#answer.textContent};
    if (this.#reasoning.textContent) answer.reasoning_content = this.#reasoning.textContent;
    return [{role: "user", content: this.question}, answer];
  }

  take({id, choices, usage, stats}) {
    this.replyId = id;
    setText(this.#progress, "");
    for (const {delta, draft_marks, finish_reason} of choices) {
      const marked = text => (draft_marks?.[0] ? element("mark", "", text) : text);
      if (delta.reasoning) this.#reasoning.append(marked(delta.reasoning));
      if (delta.reasoning) this.#reasoningBox.hidden = false;
      if (delta.content) this.#answer.append(marked(delta.content));
      this.finishReason ??= finish_reason;
    }
    if (!stats) return;
    this.#showMigrations(stats.migrations, stats.decode_worker);
    if (this.finishReason === "length") this.note("warn", "Cut off: the context is full.");
    this.note("stats", summary(usage, stats));
  }

  // `reply` is the router's word on where this answer runs, and `trouble` the server's state if that is not ready.
  showProgress(reply, trouble) {
    if (reply?.decode_worker) this.#showMigrations(reply.migrations, reply.decode_worker);
    let text = this.replyId ? "" : "Waiting for the first token…";
    if (reply && !reply.decode_worker) text = "Its worker was lost. Waiting for another to take the answer over…";
    else if (trouble) text = `${trouble}…`;
    setText(this.#progress, text);
  }

  note(kind, text) {
    this.#progress.before(element("p", `note ${kind}`, text));
  }

  end() {
    this.#progress.remove();
  }

  #showMigrations(numMigrations, workerId) {
    if (numMigrations <= this.#numMigrations) return;
    this.#numMigrations = numMigrations;
    this.note("warn", `Moved to ${workerId}, which goes on from the same tokens.`);
  }
}
