// Text only ever enters the page as text nodes, so nothing that a user, a model or a server writes becomes markup.

const COPIED_SHOWN_MS = 1500;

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

// `navigator.clipboard` is missing from a page that another host serves over plain HTTP, and this works on any page.
function copy(text) {
  const source = Object.assign(element("textarea", "offscreen"), {value: text, readOnly: true});
  source.oncopy = event => {  // the field's own value has lost any carriage returns
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.body.append(source);
  source.select();
  const isCopied = document.execCommand("copy");
  source.remove();
  return isCopied;
}

export function copyButton(label, text) {
  const button = element("button", "copy", label);
  button.onclick = () => {
    button.textContent = copy(text) ? "Copied" : "The browser refused";
    button.focus();
    setTimeout(() => (button.textContent = label), COPIED_SHOWN_MS);
  };
  return button;
}
