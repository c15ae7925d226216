// Keeps the conversation and the fields over a reload. Session storage belongs to one tab, and ends with it.

import {$} from "./dom.js";
import {Turn} from "./turn.js";

const STORAGE_KEY = `kvbaton:v1:${location.pathname}`;  // a proxy may serve several deployments from one origin
const FIELDS = {key: "value", prompt: "value", temperature: "value", think: "checked"};

export function saveSession(turns) {
  const fields = Object.fromEntries(Object.entries(FIELDS).map(([id, property]) => [id, $(id)[property]]));
  try {
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify({fields, turns}));
  } catch (error) {  // the browser's settings forbid storage, or it is full
    console.warn("The conversation could not be kept.", error);
  }
}

// Fills the fields in, and returns the turns.
export function restoreSession() {
  let saved = null;
  try {
    saved = JSON.parse(sessionStorage.getItem(STORAGE_KEY));
  } catch (error) {
    console.warn("No conversation could be restored.", error);
  }
  if (!saved) return [];
  for (const [id, property] of Object.entries(FIELDS)) $(id)[property] = saved.fields[id];
  $("key").hidden = !$("key").value;
  return saved.turns.map(Turn.fromJSON);
}
