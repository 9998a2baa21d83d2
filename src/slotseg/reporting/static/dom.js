// DOM and formatting helpers. All user text enters the page through text nodes or attributes.

const getElement = id => document.getElementById(id);
const queryAll = (selector, root = document) => [...root.querySelectorAll(selector)];

/** Returns a copy of the element in the <template> with the given id. */
function cloneTemplate(id) {
  return document.importNode(getElement(id).content.firstElementChild, true);
}

function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

function createSvgElement(tag, attributes) {
  return setAttributes(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes);
}

/** Sets the children of `parent`, unless they are unchanged: detaching an element drops its focus. */
function updateChildren(parent, children) {
  const isUnchanged = parent.children.length === children.length &&
    children.every((child, index) => child === parent.children[index]);
  if (!isUnchanged) parent.replaceChildren(...children);
}

/** Sets the options of `select` from [value, label] pairs, and keeps its value if possible. */
function updateOptions(select, entries) {
  const currentEntries = [...select.options].map(option => [option.value, option.textContent]);
  if (JSON.stringify(currentEntries) === JSON.stringify(entries)) return;
  const value = select.value;
  select.replaceChildren(...entries.map(([optionValue, label]) => new Option(label, optionValue)));
  if (entries.some(([optionValue]) => optionValue === value)) select.value = value;
}

function formatCount(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

function formatPercentage(percentage) {
  return (percentage / 100).toFixed(2);
}

/** Shows `text` in the live regions of the page and of the viewer. */
function showMessage(text, { isError = false } = {}) {
  for (const output of queryAll(".message")) {
    output.textContent = text;
    output.classList.toggle("error", isError);
  }
}

/** Returns the shortcut that a keydown `event` names, or null if the event is not a shortcut. */
function getShortcut(event) {
  if (event.altKey || event.target.matches("input[type=text], input[type=search], select")) return null;
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  return (event.ctrlKey || event.metaKey) && key !== "z" ? null : key;
}

/** Whether the viewer covers the page. Previews then wait, since they would slow down each edit. */
function isViewerOpen() {
  return getElement("viewer").open;
}
