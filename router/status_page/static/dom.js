// Writes to the document. All text goes through `textContent`, so no text can become markup.

export const find = (selector, root = document) => root.querySelector(selector);

/** Leaves an element alone if its text is unchanged, so that the user's selection survives. */
export function setText(element, text) {
  if (element.textContent !== String(text)) element.textContent = text;
}

export function setWidth(element, share) {
  element.style.width = `${100 * (share || 0)}%`;
}

/** Gives `parent` one child for each item. Children are reused, and `create` makes missing ones. */
export function showList(parent, items, create, show) {
  while (parent.children.length > items.length) parent.lastElementChild.remove();
  items.forEach((item, at) => show(parent.children[at] ?? parent.appendChild(create()), item));
}

export const fromTag = (tag) => () => document.createElement(tag);
export const fromTemplate = (selector) => () => find(selector).content.firstElementChild.cloneNode(true);
