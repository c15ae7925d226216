// One question and its answer, with what happened to the answer on its way.

import {copyButton, count, element, setText} from "./dom.js";
import {MarkdownView} from "./markdown.js";
import {MarkedText} from "./marked-text.js";

const CUT_REASONS = {
  length: "Cut off: the context is full. Press New chat to start again.",
  abort: "Cut off: the server aborted the answer.",
};

function promptFigures(usage) {
  const cached = usage.prompt_tokens_details.cached_tokens;
  const parts = [cached, usage.prompt_tokens - cached].map(number => number.toLocaleString("en"));
  return `${count(usage.prompt_tokens, "prompt token")}: ${parts[0]} cached, ${parts[1]} computed.`;
}

// What is handed off is no part of the prompt's sum. It may have been cached on the prefill worker, and a decode
// worker that takes an answer over is handed the answer so far as well.
function handOffFigures(usage, stats) {
  const receivers = stats.decode_workers.filter(worker => worker.transferred_tokens);
  const handOffs = receivers.map(worker => `${count(worker.transferred_tokens, "token")} to ${worker.id}`);
  if (handOffs.length) return `Handed off: ${handOffs.join(", then ")} from ${stats.prefill_worker}.`;
  const neededPrefill = usage.prompt_tokens - 1 > usage.prompt_tokens_details.cached_tokens;
  return neededPrefill ? "The prompt was prefilled by the decode worker itself." : "";
}

function answerFigures(usage, stats) {
  const total = count(usage.completion_tokens, "new token");
  const workers = stats.decode_workers;
  if (workers.length === 1) return `${total} from ${workers[0].id}.`;
  const shares = workers.map(worker => `${worker.completion_tokens.toLocaleString("en")} from ${worker.id}`);
  return shares.length ? `${total}: ${shares.join(", ")}.` : "";
}

function summary(usage, stats) {
  const sentences = [
    promptFigures(usage),
    handOffFigures(usage, stats),
    stats.recomputed_tokens && `${count(stats.recomputed_tokens, "token")} had to be recomputed.`,
    answerFigures(usage, stats),
    stats.drafted_tokens && `${stats.accepted_tokens} of ${count(stats.drafted_tokens, "draft")} accepted.`,
  ];
  return sentences.filter(Boolean).join(" ");
}

export class Turn {
  replyId = null;  // known from the first event on
  finishReason = null;
  #reasoning = new MarkedText();
  #answer = new MarkedText();
  #notes = [];
  #numMigrations = 0;
  #isRenderPending = false;
  #reasoningView = new MarkdownView("reasoning");
  #reasoningBox = element("details", "reasoning-box", element("summary", "", "Reasoning"), this.#reasoningView.node);
  #answerView = new MarkdownView("answer");
  #progress = element("p", "note progress", "Waiting for the first token…");

  constructor(question) {
    this.question = question;
    Object.assign(this.#reasoningBox, {hidden: true, open: true});
    this.#progress.role = "status";
    this.node = element("article", "turn", element("div", "question", question));
    this.node.append(this.#reasoningBox, this.#answerView.node, this.#progress);
  }

  static fromJSON({question, reasoning, answer, notes, hasEnded}) {
    const turn = new Turn(question);
    turn.#reasoning = new MarkedText(reasoning.text, reasoning.marks);
    turn.#answer = new MarkedText(answer.text, answer.marks);
    for (const {kind, text} of notes) turn.note(kind, text);
    if (!hasEnded) turn.note("warn", "Cut off: the page was reloaded.");
    turn.end();
    return turn;
  }

  toJSON() {
    const hasEnded = !this.#progress.parentNode;
    return {question: this.question, reasoning: this.#reasoning, answer: this.#answer, notes: this.#notes, hasEnded};
  }

  // For the next request. An answer that was stopped or cut stays in the conversation, as far as it got.
  get messages() {
    const answer = {role: "assistant", content: this.#answer.text};
    if (this.#reasoning.text) answer.reasoning_content = this.#reasoning.text;
    return [{role: "user", content: this.question}, answer];
  }

  take({id, choices, usage, stats}) {
    this.replyId = id;
    setText(this.#progress, "");
    for (const {delta, draft_marks, finish_reason} of choices) {
      this.#reasoning.append(delta.reasoning ?? "", draft_marks?.[0]);
      this.#answer.append(delta.content ?? "", draft_marks?.[0]);
      this.finishReason ??= finish_reason;
    }
    if (!this.#isRenderPending) requestAnimationFrame(() => this.#render());  // once a frame, however fast tokens come
    this.#isRenderPending = true;
    if (!stats) return;
    this.#showMigrations(stats.migrations, stats.decode_worker);
    if (this.finishReason in CUT_REASONS) this.note("warn", CUT_REASONS[this.finishReason]);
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
    this.#notes.push({kind, text});
    this.#progress.before(element("p", `note ${kind}`, text));
  }

  end() {
    this.#render();
    this.#progress.remove();
    if (this.#answer.text) this.node.append(copyButton("Copy answer", this.#answer.text));
  }

  #render() {
    this.#isRenderPending = false;
    this.#reasoningBox.hidden = !this.#reasoning.text;
    this.#reasoningView.show(this.#reasoning);
    this.#answerView.show(this.#answer);
  }

  #showMigrations(numMigrations, workerId) {
    if (numMigrations <= this.#numMigrations) return;
    this.#numMigrations = numMigrations;
    this.note("warn", `Moved to ${workerId}, which goes on from the same tokens.`);
  }
}
