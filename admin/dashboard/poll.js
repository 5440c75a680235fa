// Keeps the page current, and asks for the admin token when the port wants one.

const PATIENCE_MS = 5000;
const STORED_TOKEN = "anteroom-token";

/** The server's explanation of why it needs a token. */
class Unauthorized extends Error {}

/** @type {(selector: string) => HTMLElement} */
const find = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));

/** @template Reply @param {string} path @returns {Promise<Reply>} */
export async function read(path) {
  const token = sessionStorage.getItem(STORED_TOKEN);
  if (/\p{Cc}/u.test(token ?? "")) throw new Unauthorized("That token holds a control character. Type it again.");
  // A header's value is bytes, which `fetch` takes as one character each.
  const bytes = String.fromCharCode(...new TextEncoder().encode(`Bearer ${token}`));
  const headers = token == null ? undefined : { authorization: bytes };
  const reply = await fetch(path, { headers, cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS) });
  if (reply.status === 401) {
    const objection = await reply.text();
    if (objection.includes("Bearer")) throw new Unauthorized(token == null ? "" : "That token was refused.");
    throw new Unauthorized(objection);
  }
  if (reply.status === 431 && token != null) throw new Unauthorized("That token is too long.");
  if (!reply.ok) throw new Error((reply.status === 404 && (await reply.text())) || `status ${reply.status}`);
  return reply.json();
}

/** @type {(node: Node) => boolean} */
function isSelected(node) {
  const selection = getSelection();
  return !!selection && !selection.isCollapsed && selection.containsNode(node, true);
}

/** Changes the nodes in place, so that focus stays. Selected text, and a table's row that has some, are left alone.
 * @type {(parent: Element, children: Node[]) => void} */
function show(parent, children) {
  const before = [...parent.childNodes];
  for (const [index, child] of children.entries()) {
    const old = before[index];
    if (!old) parent.append(child);
    else if (old.isEqualNode(child) || (old.nodeName === "TR" && isSelected(old))) continue;
    else if (old instanceof HTMLElement && child instanceof HTMLElement && old.tagName === child.tagName) {
      for (const { name } of [...old.attributes]) if (!child.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of child.attributes) {
        // The page's content policy forbids setting this one as an attribute.
        if (name === "style") old.style.cssText = value;
        else old.setAttribute(name, value);
      }
      show(old, [...child.childNodes]);
    } else if (!isSelected(old)) old.replaceWith(child);
  }
  for (const old of before.slice(children.length)) if (!isSelected(old)) old.remove();
}

/** @type {(objection: string) => Promise<void>} */
function askForToken(objection) {
  const [form, field] = [find("#sign-in"), /** @type {HTMLInputElement} */ (find("#token"))];
  find("#objection").textContent = objection;
  form.hidden = false;
  field.focus();
  return new Promise((resolve) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem(STORED_TOKEN, field.value.trim());
      field.value = "";
      form.hidden = true;
      resolve();
    };
  });
}

/**
 * A pause holds the panels still. Polling goes on, so that the page still tells of a lost process or a refused token.
 * @param {string} part
 * @param {number} everyMs
 * @param {() => Promise<HTMLElement[]>} render
 * @param {() => string} phase What to call the process while it answers.
 * @returns {Promise<never>}
 */
export async function keepShowing(part, everyMs, render, phase = () => "Live") {
  const [main, state, pause] = [find("main"), find("#state"), find("#pause")];
  find("#part").textContent = part;
  document.title = `Anteroom ${part}`;
  let [isPaused, status] = [false, "Connecting"];
  const say = (/** @type {string} */ latest) => {
    status = latest;
    const text = !isPaused ? status : status === "Live" ? "Paused" : `Paused. ${status}`;
    if (state.textContent !== text) state.textContent = text;
    state.classList.toggle("bad", status !== "Live");
    main.classList.toggle("stale", status.startsWith("Not live"));
  };
  pause.onclick = () => {
    isPaused = !isPaused;
    pause.textContent = isPaused ? "Resume" : "Pause";
    say(status);
  };
  for (;;) {
    try {
      if (!document.hidden) {
        const panels = await render();
        if (!isPaused || !main.hasChildNodes()) show(main, panels);
        say(phase());
      }
    } catch (error) {
      if (error instanceof Unauthorized) {
        main.replaceChildren();
        say("Locked");
        await askForToken(error.message);
        continue;
      }
      say(`Not live: ${error instanceof Error ? error.message : error}`);
    }
    await new Promise((resolve) => setTimeout(resolve, everyMs));
  }
}
