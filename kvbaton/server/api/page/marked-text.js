// Text that knows which of its characters came from accepted drafts. Cutting and joining it keeps the marks in place.

import {element} from "./dom.js";

export class MarkedText {
  // `marks` is as long as `text`. It has "1" for each character of an accepted draft, and "0" for each other.
  constructor(text = "", marks = "0".repeat(text.length)) {
    this.text = text;
    this.marks = marks;
  }

  static joinLines(lines) {
    return new MarkedText(lines.map(line => line.text).join("\n"), lines.map(line => line.marks).join("0"));
  }

  append(text, isDraft) {
    this.text += text;
    this.marks += (isDraft ? "1" : "0").repeat(text.length);
  }

  slice(start, end) {
    return new MarkedText(this.text.slice(start, end), this.marks.slice(start, end));
  }

  trim() {
    return this.slice(this.text.length - this.text.trimStart().length, this.text.trimEnd().length);
  }

  split(separator) {
    const pieces = [];
    let start = 0;
    for (const match of this.text.matchAll(separator)) {
      pieces.push(this.slice(start, match.index));
      start = match.index + match[0].length;
    }
    return [...pieces, this.slice(start)];
  }

  toFragment() {
    const fragment = new DocumentFragment();
    for (const run of this.marks.matchAll(/0+|1+/g)) {
      const text = this.text.slice(run.index, run.index + run[0].length);
      fragment.append(run[0].startsWith("1") ? element("mark", "", text) : text);
    }
    return fragment;
  }
}
