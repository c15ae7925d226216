// Text only ever enters the page as text nodes, so nothing that a user, a model or a server writes becomes markup.

export const $ = id => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// A screen reader announces every write, even of the same words.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}
