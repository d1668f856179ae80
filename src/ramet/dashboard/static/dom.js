// A minimal virtual DOM. At every update, a view describes its whole page with `h`, and `patch` changes only what
// differs on the screen. So the scroll position, the focus and whatever the reader has unfolded all survive.
//
// A string only ever becomes a text node. Nothing is parsed as HTML, so a model's output cannot inject any.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
/** These props are set as properties of the element. All others are set as attributes. */
const PROPERTY_NAMES = /^(on.*|value|checked|spec)$/;

/**
 * Describe an element, as in `h("td.number", { title: "Reward" }, 0.5)`.
 *
 * `selector` is a tag followed by classes. The object of props is optional, and its `key` tells apart siblings with
 * the same selector. Children may be nested in arrays. Those that are null, undefined, false or "" are left out.
 */
export function h(selector, ...children) {
  const hasProps = children[0]?.constructor === Object && !children[0].selector;
  const props = hasProps ? children.shift() : {};
  return { selector, props, children, identity: `${selector} ${props.key ?? ""}` };
}

/** Make the content of a DOM element match `children`. A node is reused if its selector and key are still wanted. */
export function patch(parent, children) {
  const descriptions = children
    .flat(Infinity)
    .filter((child) => child != null && child !== false && child !== "")
    .map((child) => (child.selector ? child : { identity: "text", text: String(child) }));

  const reusable = new Map();
  for (const node of parent.childNodes) {
    if (!reusable.has(node.identity)) reusable.set(node.identity, []);
    reusable.get(node.identity).push(node);
  }
  const nodes = descriptions.map((child) => reusable.get(child.identity)?.shift() ?? createNode(child, parent));
  for (const unused of reusable.values()) unused.forEach((node) => node.remove());

  // A node that is already in its place is not moved, since moving it would take its focus away.
  let nodeInPlace = parent.firstChild;
  nodes.forEach((node, index) => {
    if (node === nodeInPlace) nodeInPlace = node.nextSibling;
    else parent.insertBefore(node, nodeInPlace);
    updateNode(node, descriptions[index]);
  });
}

function createNode({ selector, identity }, parent) {
  const tag = selector?.split(".")[0];
  let node;
  if (!tag) node = document.createTextNode("");
  else if (tag === "svg" || parent.namespaceURI === SVG_NAMESPACE) node = document.createElementNS(SVG_NAMESPACE, tag);
  else node = document.createElement(tag);
  return Object.assign(node, { identity, appliedProps: {} });
}

function updateNode(node, { selector, props, children, text }) {
  if (!selector) {
    if (node.data !== text) node.data = text;
    return;
  }
  const [tag, ...classes] = selector.split(".");
  const isCustomElement = tag.includes("-"); // Such an element draws its own content.
  if (!isCustomElement) patch(node, children);

  const className = [...classes, props.class].filter(Boolean).join(" ");
  const wanted = { ...props, class: className || null, key: undefined };
  for (const name of Object.keys({ ...node.appliedProps, ...wanted })) {
    if (wanted[name] !== node.appliedProps[name]) setProp(node, name, wanted[name]);
  }
  node.appliedProps = wanted;
}

function setProp(node, name, value) {
  const isBeingTyped = name === "value" && node.matches("input:not([type=range]):focus");
  if (isBeingTyped) return;
  // The content security policy forbids the `style` attribute, but allows the property.
  if (name === "style") node.style.cssText = value ?? "";
  else if (PROPERTY_NAMES.test(name)) node[name] = value ?? null;
  else if (value == null || value === false) node.removeAttribute(name);
  else node.setAttribute(name, value === true ? "" : value);
}
