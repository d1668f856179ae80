// Views describe the page anew at every update, and `patch` changes only what differs. So scroll position, focus and
// whatever the reader has unfolded all survive. A string only ever becomes a text node: nothing is parsed as HTML.

/** `selector` is a tag with classes, as in "td.number". A `key` tells apart siblings of one selector. */
export function h(selector, ...children) {
  const first = children[0];
  const props = first?.constructor === Object && !first.selector ? children.shift() : {};
  return { selector, props, children, identity: `${selector} ${props.key ?? ""}` };
}

export function patch(parent, children) {
  const wanted = children
    .flat(Infinity)
    .filter((child) => child != null && child !== false && child !== "")
    .map((child) => (child.selector ? child : { identity: "text", text: String(child) }));
  const spare = new Map();
  for (const node of parent.childNodes) {
    if (!spare.has(node.identity)) spare.set(node.identity, []);
    spare.get(node.identity).push(node);
  }
  const nodes = wanted.map((child) => spare.get(child.identity)?.shift() ?? create(child));
  for (const unused of spare.values()) unused.forEach((node) => node.remove());
  let next = parent.firstChild;
  nodes.forEach((node, index) => {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
    update(node, wanted[index]);
  });
}

function create({ selector, identity }) {
  const node = selector ? document.createElement(selector.split(".")[0]) : document.createTextNode("");
  return Object.assign(node, { identity, given: {} });
}

function update(node, { selector, props, children, text }) {
  if (!selector) {
    if (node.data !== text) node.data = text;
    return;
  }
  const [tag, ...classes] = selector.split(".");
  if (!tag.includes("-")) patch(node, children); // a custom element draws its own
  const given = { ...props, class: [...classes, props.class].filter(Boolean).join(" ") || null, key: undefined };
  for (const name of Object.keys({ ...node.given, ...given })) {
    if (given[name] !== node.given[name]) set(node, name, given[name]);
  }
  node.given = given;
}

function set(node, name, value) {
  if (name === "style") node.style.cssText = value ?? "";
  else if (name === "value" && node.matches("input:not([type=range]):focus"))
    return; // still being typed
  else if (/^(on.*|value|checked|spec)$/.test(name)) node[name] = value ?? null;
  else if (value == null || value === false) node.removeAttribute(name);
  else node.setAttribute(name, value === true ? "" : value);
}
