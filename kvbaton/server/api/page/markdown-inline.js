// Markdown inside a paragraph: code spans and emphasis. HTML, links and images stay as the text that was written.

import {element} from "./dom.js";

// An escaped sign, a code span, backticks that nothing closes, or a run of emphasis signs.
const TOKEN = /\\(?<escaped>[*_`|#])|(?<ticks>`+)(?!`)(?<code>.*?[^`])\k<ticks>(?!`)|`+|(?<run>\*+|_+)/gs;
const SPACE = /\s/;
const PUNCTUATION = /[\p{P}\p{S}]/u;

function codeSpan(content) {
  const isPadded = /^ .*\S.* $/s.test(content.text);
  return element("code", "", (isPadded ? content.slice(1, -1) : content).toFragment());
}

// Says whether a run of signs leans on the character at its `inner` side. CommonMark calls this flanking.
function leansOn(inner, outer, sign) {
  const isAtWordEdge = SPACE.test(outer) || PUNCTUATION.test(outer);
  if (SPACE.test(inner)) return false;
  return isAtWordEdge || (sign === "*" && !PUNCTUATION.test(inner));  // so snake_case keeps its underscores
}

// Each run of signs is first added as text. When a later run closes it, what lies between them is wrapped.
class Emphasis {
  #openers = {"*": [], "_": []};  // the runs that may yet be closed, in order

  constructor(parent) {
    this.parent = parent;
  }

  addRun(text, start, end) {
    const [before, sign, after] = [text[start - 1] ?? " ", text[start], text[end] ?? " "];
    const node = new Text(text.slice(start, end));
    this.parent.append(node);
    const openers = this.#openers[sign];
    if (leansOn(before, after, sign)) {
      while (node.length && openers.length) this.#wrap(openers.at(-1), node);
    }
    if (node.length && leansOn(after, before, sign)) openers.push({node, start});
  }

  #wrap(opener, closer) {
    const numSigns = Math.min(2, opener.node.length, closer.length);
    const wrapper = element(numSigns === 2 ? "strong" : "em", "");
    while (opener.node.nextSibling !== closer) wrapper.append(opener.node.nextSibling);
    closer.before(wrapper);
    opener.node.deleteData(0, numSigns);
    closer.deleteData(0, numSigns);
    for (const openers of Object.values(this.#openers)) {  // those that are used up, or inside the wrapper, are done
      while (openers.length && (openers.at(-1).start > opener.start || !openers.at(-1).node.length)) openers.pop();
    }
  }
}

export function renderInline(source) {
  const fragment = new DocumentFragment();
  const emphasis = new Emphasis(fragment);
  let textStart = 0;
  for (const match of source.text.matchAll(TOKEN)) {
    const {escaped, ticks, run} = match.groups;
    const [start, end] = [match.index, match.index + match[0].length];
    fragment.append(source.slice(textStart, start).toFragment());
    if (run) emphasis.addRun(source.text, start, end);
    else if (ticks) fragment.append(codeSpan(source.slice(start + ticks.length, end - ticks.length)));
    else fragment.append(escaped ?? match[0]);
    textStart = end;
  }
  fragment.append(source.slice(textStart).toFragment());
  return fragment;
}
