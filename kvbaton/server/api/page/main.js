// The conversation: sends its messages, and keeps it and the deployment's view up to date.

import {ApiError, call, streamEvents} from "./api.js";
import {Deployment} from "./deployment.js";
import {$} from "./dom.js";
import {restoreSession, saveSession} from "./session.js";
import {Turn} from "./turn.js";

const POLL_INTERVAL_MS = 400;
const BOTTOM_SLACK_PX = 40;
const NARROW_SCREEN = "(max-width: 32rem)";  // where the style sheet puts the panels above the conversation

const deployment = new Deployment();
let turns = restoreSession();
let running = null;  // the turn that is being answered, and how to stop it
let followsEnd = true;

async function streamAnswer(turn, signal) {
  const request = {
    messages: [...turns.flatMap(earlier => earlier.messages), {role: "user", content: turn.question}],
    chat_template_kwargs: {enable_thinking: $("think").checked, thinking: $("think").checked},
    stream: true,
    stream_options: {include_usage: true},
    return_draft_marks: true,
  };
  if ($("temperature").value) request.temperature = $("temperature").valueAsNumber;  // else the checkpoint's own
  const response = await call("v1/chat/completions", {method: "POST", body: JSON.stringify(request), signal});
  for await (const event of streamEvents(response)) turn.take(event);
  if (!turn.finishReason) throw new Error("the stream ended early");
}

function remedyFor(error) {
  if (error.code !== "context_length_exceeded") return "";
  return turns.length ? " Press New chat to start again; your message is kept." : " Shorten the message.";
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
    $("error").textContent = `Not answered: ${reason}.${remedyFor(error)}`;
  }
}

function setRunning(value) {
  running = value;
  const focused = document.activeElement;
  $("send").disabled = $("clear").disabled = Boolean(running);
  $("stop").disabled = !running;
  if (focused.disabled) $("prompt").focus();  // a disabled button would drop the focus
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
  $("ask").requestSubmit();  // which checks the temperature first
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

// A phone may discard a hidden tab without any further event, so the session is saved whenever the page is hidden.
document.onvisibilitychange = () => saveSession(running ? [...turns, running.turn] : turns);

$("turns").append(...turns.map(turn => turn.node));
$("events-panel").open = !matchMedia(NARROW_SCREEN).matches;
watch();
