// The conversation: sends its messages, and keeps it and the deployment's view up to date.

import {ApiError, call, streamEvents} from "./api.js";
import {Deployment} from "./deployment.js";
import {$} from "./dom.js";
import {Turn} from "./turn.js";

const POLL_INTERVAL_MS = 400;
const BOTTOM_SLACK_PX = 40;

const deployment = new Deployment();
let turns = [];
let running = null;  // the turn that is being answered, and how to stop it
let followsEnd = true;

async function streamAnswer(turn, signal) {
  const request = {
    messages: [...turns.flatMap(earlier => earlier.messages), {role: "user", content: turn.question}],
    chat_template_kwargs: {enable_thinking: $("think").checked, thinking: $("think").checked},
    temperature: 0,
    stream: true,
    stream_options: {include_usage: true},
    return_draft_marks: true,
  };
  const response = await call("v1/chat/completions", {method: "POST", body: JSON.stringify(request), signal});
  for await (const event of streamEvents(response)) turn.take(event);
  if (!turn.finishReason) throw new Error("the stream ended early");
}

function showFailure(turn, error) {
  const reason = error instanceof ApiError ? error.message : "the connection to the server failed";
  if (error.name === "AbortError") {
    turn.note("warn", "Stopped.");
  } else if (turn.replyId) {
    turn.note("bad", `Cut off: ${reason}.`);
  } else {  // nothing came of it, so the message goes back to be sent again
    turn.node.remove();
    $("prompt").value = [turn.question, $("prompt").value].filter(Boolean).join("\n");
    $("error").textContent = `Not answered: ${reason}.`;
  }
}

function setRunning(value) {
  running = value;
  $("send").disabled = $("clear").disabled = Boolean(running);
  $("stop").disabled = !running;
}

async function send() {
  if (running || !$("prompt").value.trim()) return;
  const turn = new Turn($("prompt").value);
  $("prompt").value = $("error").textContent = "";
  $("turns").append(turn.node);
  followsEnd = true;
  setRunning({turn, controller: new AbortController()});
  await streamAnswer(turn, running.controller.signal).catch(error => showFailure(turn, error));
  turn.end();
  if (turn.node.isConnected) turns.push(turn);
  setRunning(null);
}

async function watch() {
  const turn = running?.turn;
  const wasReady = deployment.state === "ready";
  const reply = await deployment.poll(turn?.replyId);
  const isReady = deployment.state === "ready";
  if (isReady && !wasReady) $("error").textContent = "";  // its cause has passed
  if (turn && turn === running?.turn) turn.showProgress(reply, isReady ? null : deployment.stateText);
  setTimeout(watch, POLL_INTERVAL_MS);
}

$("ask").onsubmit = event => {
  event.preventDefault();
  send();
};
$("prompt").onkeydown = event => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
$("prompt").oninput = () => ($("error").textContent = "");
$("stop").onclick = () => running?.controller.abort();
$("clear").onclick = () => {
  turns = [];
  $("turns").replaceChildren();
  $("error").textContent = "";
  $("prompt").focus();
};

// The view follows a growing answer, unless the reader has scrolled up.
const scroller = $("scroller");
let lastScrollTop = 0;
scroller.onscroll = () => {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < BOTTOM_SLACK_PX;
  followsEnd = isAtEnd || (followsEnd && scroller.scrollTop >= lastScrollTop);
  lastScrollTop = scroller.scrollTop;
};
const resizes = new ResizeObserver(() => followsEnd && scroller.scrollTo(0, scroller.scrollHeight));
for (const node of [scroller, $("turns")]) resizes.observe(node);

watch();
