// Shows a growing answer as Markdown: paragraphs, fenced code, lists, headings, quotes, rules and tables.
//
// A reader is given the lines and an index. If its kind of block begins there, it returns the index of the line after
// the block, and a function that builds the block's node. Lines are `MarkedText`, so drafts stay marked.

import {copyButton, element} from "./dom.js";
import {renderInline} from "./markdown-inline.js";
import {MarkedText} from "./marked-text.js";

const FENCE = /^(?<indent> *)(?<fence>`{3,}(?!.*`)|~{3,})(?<language>.*)/s;
const HEADING = /^ {0,3}(?<level>#{1,6}) +/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const LIST_ITEM = /^ *(?:[-*+]|(?<number>\d{1,9})[.)]) +/;
const TABLE_DIVIDER = /^(?=.*\|)(?=.*-)[ |:-]+$/;
const MAX_NESTING = 16;  // of lists and quotes. Deeper ones stay text, so a model that repeats ">" overflows no stack

const isBlank = line => !line.text.trim();
const indentOf = line => line.text.search(/[^ \t]|$/);
const dedent = (line, width) => line.slice(Math.min(width, indentOf(line)));

function firstIndexFrom(lines, start, isWanted) {
  let index = start;
  while (index < lines.length && !isWanted(lines[index], index)) index++;
  return index;
}

// A fence that is not closed yet runs to the end, so code looks like code while it streams.
function readCode(lines, start) {
  const opening = FENCE.exec(lines[start].text);
  if (!opening) return null;
  const {indent, fence, language} = opening.groups;
  const closingFence = new RegExp(`^ {0,${indent.length + 3}}${fence}+\\s*$`);
  const closing = firstIndexFrom(lines, start + 1, line => closingFence.test(line.text));
  const build = () => {
    const code = MarkedText.joinLines(lines.slice(start + 1, closing).map(line => dedent(line, indent.length)));
    const caption = element("figcaption", "", element("span", "", language), copyButton("Copy code", code.text));
    return element("figure", "", caption, element("pre", "", element("code", "", code.toFragment())));
  };
  return {end: closing + 1, build};
}

function readHeading(lines, start) {
  const heading = HEADING.exec(lines[start].text);
  if (!heading) return null;
  const tag = `h${Math.min(6, heading.groups.level.length + 2)}`;  // below the page's own headings
  return {end: start + 1, build: () => element(tag, "", renderInline(lines[start].slice(heading[0].length)))};
}

function readRule(lines, start) {
  return RULE.test(lines[start].text) ? {end: start + 1, build: () => element("hr", "")} : null;
}

function readQuote(lines, start, depth) {
  if (!QUOTE.test(lines[start].text)) return null;
  const end = firstIndexFrom(lines, start, line => !QUOTE.test(line.text));
  const unquote = line => line.slice(QUOTE.exec(line.text)[0].length);
  return {end, build: () => element("blockquote", "", renderBlocks(lines.slice(start, end).map(unquote), depth + 1))};
}

// An item has the lines that are indented further than its marker. Models seldom indent as far as CommonMark asks.
function readList(lines, start, depth) {
  const first = LIST_ITEM.exec(lines[start].text);
  if (!first) return null;
  const firstNumber = first.groups.number;
  const items = [];
  let end = start;
  while (end < lines.length && !RULE.test(lines[end].text)) {
    const marker = LIST_ITEM.exec(lines[end].text);
    if (!marker || Boolean(marker.groups.number) !== Boolean(firstNumber)) break;
    const head = lines[end];
    const next = firstIndexFrom(lines, end + 1, line => !isBlank(line) && indentOf(line) <= indentOf(head));
    items.push({head, width: marker[0].length, rest: lines.slice(end + 1, next)});
    end = next;
  }
  const build = () => {
    const list = element(firstNumber ? "ol" : "ul", "");
    if (firstNumber) list.start = Number(firstNumber);
    for (const {head, width, rest} of items) {
      const margin = Math.min(width, indentOf(rest.find(line => !isBlank(line)) ?? head));
      const content = [head.slice(width), ...rest.map(line => dedent(line, margin))];
      list.append(element("li", "", renderBlocks(content, depth + 1)));
    }
    return list;
  };
  return {end, build};
}

function tableRow(line, cellTag) {
  const cells = line.trim().split(/(?<!\\)\|/g);
  if (!cells[0].text) cells.shift();
  if (!cells.at(-1).text) cells.pop();
  return element("tr", "", ...cells.map(cell => element(cellTag, "", renderInline(cell.trim()))));
}

function readTable(lines, start) {
  if (!lines[start].text.includes("|") || !TABLE_DIVIDER.test(lines[start + 1]?.text ?? "")) return null;
  const end = firstIndexFrom(lines, start + 2, line => !line.text.includes("|"));
  const build = () => {
    const rows = lines.slice(start + 2, end).map(line => tableRow(line, "td"));
    return element("table", "", element("thead", "", tableRow(lines[start], "th")), element("tbody", "", ...rows));
  };
  return {end, build};
}

function readOtherThanParagraph(lines, start, depth) {
  if (depth >= MAX_NESTING) return null;
  for (const read of [readCode, readHeading, readRule, readQuote, readList, readTable]) {
    const block = read(lines, start, depth);
    if (block) return block;
  }
  return null;
}

function readParagraph(lines, start, depth) {
  const endsIt = (line, index) => isBlank(line) || readOtherThanParagraph(lines, index, depth);
  const end = firstIndexFrom(lines, start + 1, endsIt);
  return {end, build: () => element("p", "", renderInline(MarkedText.joinLines(lines.slice(start, end))))};
}

function* readBlocks(lines, depth) {
  let start = 0;
  while ((start = firstIndexFrom(lines, start, line => !isBlank(line))) < lines.length) {
    const {end, build} = readOtherThanParagraph(lines, start, depth) ?? readParagraph(lines, start, depth);
    yield {source: MarkedText.joinLines(lines.slice(start, end)).text, build};
    start = end;
  }
}

function renderBlocks(lines, depth) {
  const fragment = new DocumentFragment();
  for (const block of readBlocks(lines, depth)) fragment.append(block.build());
  return fragment;
}

export class MarkdownView {
  #sources = [];  // of the blocks that are shown

  constructor(className) {
    this.node = element("div", `markdown ${className}`);
  }

  // A block whose source has not changed keeps its node, so it can be selected or copied while the answer goes on.
  show(markedText) {
    const blocks = [...readBlocks(markedText.split(/\r?\n/g), 0)];
    const numKept = firstIndexFrom(blocks, 0, (block, index) => block.source !== this.#sources[index]);
    while (this.node.children.length > numKept) this.node.lastChild.remove();
    for (const block of blocks.slice(numKept)) this.node.append(block.build());
    this.#sources = blocks.map(block => block.source);
  }
}
